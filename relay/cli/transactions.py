"""`relay transactions`: ends the stop of a transactional outbox."""

from contextlib import closing
from dataclasses import asdict

import click

from relay.cli.databases import main_database, text
from relay.cli.output import execute_option, json_option, say, say_json, say_preview, say_table
from relay.kafka.cluster import Cluster
from relay.ops.transactions import OpenBatch, Outcome, ResetPlan, TransactionReset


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
@execute_option
@json_option
def reset(assume: Outcome | None, reason: str | None, execute: bool, as_json: bool) -> None:
    """Give the outbox a new identity in Kafka, and end its stop.

    A running publisher then resumes by itself. It sends every row that this database has as unpublished.
    """
    with closing(main_database()) as db:
        resetting = TransactionReset(db, Cluster(db.settings), assume)
        if execute:
            resetting.execute(reason)
    if as_json:
        say_json({**asdict(resetting.plan), "executed": execute})
        return
    _report(resetting.plan, execute)
    if not execute:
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
