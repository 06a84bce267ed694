import math
import time
from pathlib import Path

import click

from tests.chaos import soak
from tests.chaos.series import Series, report

_POSITIVE = click.FloatRange(0, min_open=True)


@click.command(context_settings={"show_default": True})
@click.option("--seed", default=1, help="In a series, the first run's.")
@click.option("--minutes", default=6.0, type=_POSITIVE, help="How long the faults of one run last.")
@click.option("--rate", default=2500, type=click.IntRange(1), help="Events written in a second.")
@click.option("--pace", default=65, type=click.IntRange(1), help="Faults drawn in a minute.")
@click.option("--leave", is_flag=True, help='Publish with after_publish = "leave".')
@click.option("--delete", is_flag=True, help='Publish with after_publish = "delete".')
@click.option("--transactional", is_flag=True, help="Publish in Kafka transactions. A repeat fails the run.")
@click.option("--upgrade", is_flag=True, help="Start on the released commit, and upgrade under the faults.")
@click.option("--registry", is_flag=True, help="Send Avro, through a schema registry that has outages.")
@click.option("--sagas", type=int, help="Run this many sagas under the faults instead.")
@click.option("--series", is_flag=True, help="Run the modes in turn until --events and --faults are reached.")
@click.option("--events", default=10_000_000, help="The goal of a series.")
@click.option("--faults", default=2000, help="The goal of a series.")
@click.option(
    "--limit", type=click.FloatRange(0), help="Stop a series in about this many minutes. 0 only reports."
)
@click.option(
    "--results",
    default="build/chaos/series.jsonl",
    type=click.Path(dir_okay=False, path_type=Path),
    help="A series adds its runs to this file, and goes on from those in it. Failed runs' logs go beside it.",
)
def main(seed, minutes, rate, pace, sagas, series, events, faults, limit, results, **flags):
    """Random faults on three brokers, two databases, three publishers and three sinks, then a verdict."""
    given = {name for name, value in (flags | {"sagas": sagas, "series": series}).items() if value}
    _refuse_conflicts(given)
    if limit is not None and not series:
        raise click.UsageError("--limit is for --series. One run takes --minutes.")
    began = time.monotonic()

    def say(text):
        click.echo(f"{time.monotonic() - began:6.1f} s  {text}", err=True)

    if sagas:
        from tests.chaos import sagas as saga_run

        raise SystemExit(0 if saga_run.run(sagas, seed) else 1)
    if series:
        whole = Series(results, events, faults)
        whole.run(seed, 60 * minutes, rate, pace, math.inf if limit is None else 60 * limit, say)
        runs, missing = whole.results, whole.missing()
    else:
        after_publish = "leave" if flags["leave"] else "delete" if flags["delete"] else "mark"
        mode = soak.Mode(after_publish, flags["transactional"], flags["upgrade"], flags["registry"])
        with soak.SoakRig() as rig:
            logs = results.with_name(f"seed-{seed}")
            runs, missing = [soak.run(rig, mode, seed, 60 * minutes, rate, pace, logs, say)], ()
    click.echo(report(runs))
    if any(missing):
        say("{:,} events and {:,} faults are missing. Run it again to go on".format(*missing))
    raise SystemExit(1 if any(run.failed for run in runs) else 3 if any(missing) else 0)


def _refuse_conflicts(given):
    excluded = {
        "series": given,
        "sagas": given,
        "leave": {"delete"},
        "upgrade": {"leave", "transactional", "registry"},  # the released commit has none of them
    }
    for flag, others in excluded.items():
        if flag in given and (clashing := given & others - {flag}):
            raise click.UsageError(f"--{flag} and --{min(clashing)} exclude each other.")


main(prog_name="./dev chaos")
