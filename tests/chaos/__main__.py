import time

import click

from tests.chaos import orders
from tests.chaos.rig import Rig


@click.command()
@click.option("--seed", default=1, show_default=True)
@click.option("--minutes", default=2.0, show_default=True, help="Longer if the writers fall behind.")
@click.option("--rate", default=1750, show_default=True, help="Events written in a second.")
@click.option("--sagas", type=int, help="Run this many sagas under the faults instead.")
@click.option("--leave", is_flag=True, help='Publish with after_publish = "leave".')
@click.option("--delete", is_flag=True, help='Publish with after_publish = "delete".')
@click.option("--transactional", is_flag=True, help="Publish in Kafka transactions. A repeat fails the run.")
def main(seed, minutes, rate, sagas, leave, delete, transactional):
    """Random faults on three brokers, two databases, three publishers and three sinks, then a verdict."""
    if leave and delete:
        raise click.UsageError("--leave and --delete exclude each other.")
    if sagas and (leave or delete or transactional):
        raise click.UsageError("--sagas takes none of --leave, --delete and --transactional.")
    after_publish = "leave" if leave else "delete" if delete else "mark"
    began = time.monotonic()

    def say(text):
        click.echo(f"{time.monotonic() - began:6.1f} s  {text}", err=True)

    if sagas:
        from tests.chaos import sagas as saga_run

        raise SystemExit(0 if saga_run.run(sagas, seed) else 1)
    with Rig() as rig:
        verdict, faults, surprises = orders.run(
            rig, seed, 60 * minutes, rate, say, after_publish=after_publish, transactional=transactional
        )
    figures = {
        **dict(faults.most_common()),
        "faults in all": faults.total(),
        **verdict.protocol,
        "events committed": verdict.committed,
        "repeats in the topic": verdict.repeats,
        **verdict.counts(),
        "unexpected errors": len(surprises),
    }
    for label, figure in figures.items():
        click.echo(f"{label:<36}{figure:>10,}")
    for line in surprises[:5]:
        click.echo(line)
    for side, event_id, error in verdict.wrongly_parked[:5]:
        click.echo(f"wrongly parked in the {side}: {event_id}: {error}")
    for place, findings in (("topic", verdict.topic), ("effects", verdict.effects)):
        for kind, ids in findings.faults().items():
            click.echo(f"{kind} in the {place}: {ids[:5]}")
    raise SystemExit(1 if surprises or any(verdict.counts().values()) else 0)


main(prog_name="./dev chaos")
