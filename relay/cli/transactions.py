"""`relay transactions`: ends the stop of a transactional outbox."""

from contextlib import closing
from dataclasses import asdict

import click

from relay.cli.common import outbox_option
from relay.cli.databases import main_database, on_each_outbox, text
from relay.cli.output import execute_option, json_option, say, say_preview, say_table
from relay.kafka.cluster import Cluster
from relay.ops.database import RelayDatabase
from relay.ops.transactions import OpenBatch, Outcome, ResetPlan, TransactionReset, read_owner


@click.group()
def transactions() -> None:
    """Resume an outbox that is published in Kafka transactions, and has stopped."""


@transactions.command()
@click.option(
    "--assume",
    type=click.Choice(["published", "unpublished"]),
    help="What became of an open batch that Kafka says nothing of. If you are wrong, published loses its "
    "events and unpublished repeats them.",
)
@click.option("--reason", type=text, help="For the audit log.")
@outbox_option
@execute_option
@json_option
def reset(assume: Outcome | None, reason: str | None, execute: bool, as_json: bool) -> None:
    """Give the outbox a new identity in Kafka, and end its stop.

    A running publisher then resumes by itself. It sends every row that this database has as unpublished.
    Of outbox.tables, it resets those that have stopped.
    """
    with closing(main_database()) as whole:
        cluster, is_for_all = (
            Cluster(whole.settings),
            whole.settings.outbox.is_many and not whole.settings.chosen_outbox,
        )

        def work(db: RelayDatabase) -> object:
            if is_for_all and db.outbox and (owner := read_owner(db.outbox)) and not owner.stopped:
                return None
            resetting = TransactionReset(db, cluster, assume)
            if execute:
                resetting.execute(reason)
            if not as_json:
                _report(resetting.plan, execute)
            return {**asdict(resetting.plan), "executed": execute}

        on_each_outbox(whole, work, as_json=as_json)
    if not (execute or as_json):
        say_preview()


def _report(plan: ResetPlan, executed: bool) -> None:
    will = "will" if executed else "would"
    if plan.stopped:
        say(f"{plan.outbox} {'had' if executed else 'has'} stopped: {plan.stopped}.")
    else:
        say(f"{plan.outbox} has not stopped, and no publisher owns it.")
    if plan.batches:
        rows = [(b.sender, b.number, f"{b.events:,}", _positions(b), _outcome(b)) for b in plan.batches]
        say_table(["Sender", "Batch", "Events", "Last records", "Counts as"], rows, "Open batches")
    say(f"It {'now has' if executed else 'would get'} a new identity in Kafka.")
    if any(not batch.outcome and not batch.error for batch in plan.batches):
        say(
            f"Publishing {will} stop again, since Kafka says nothing of an open batch. Ask the topic's consumers "
            "whether they got it, and add --assume published or --assume unpublished."
        )
        return
    if any(not batch.outcome for batch in plan.batches):
        say(f"The next owner {will} resolve the undecided batches from their topics.")
    settled = sum(batch.events for batch in plan.batches if batch.outcome == "published")
    if settled:
        say(f"{settled:,} event(s) of open batches {will} be recorded as published, and not sent.")
    say(
        f"{max(plan.unpublished - settled, 0):,} unpublished row(s) {will} be sent, even if Kafka already has them "
        "from the original of a copy, or from commits that PostgreSQL has lost. Sinks drop such repeats, and other "
        "consumers see them."
    )


def _positions(batch: OpenBatch) -> str:
    return ", ".join("{topic} {partition}@{offset}".format(**record) for record in batch.records)


def _outcome(batch: OpenBatch) -> str:
    outcome = f"{batch.outcome or 'undecided'}{' (assumed)' * batch.assumed}"
    return f"{outcome}: {batch.error}" if batch.error else outcome
