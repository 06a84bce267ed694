"""`relay baseline`: marks an adopted table's old rows as published."""

from contextlib import closing
from dataclasses import asdict
from datetime import datetime

import click
from rich.markup import escape

from relay.cli.common import DurationType, outbox_option
from relay.cli.databases import main_database, on_each_outbox
from relay.cli.output import execute_option, json_option, progress, say, say_preview
from relay.ops.database import RelayDatabase
from relay.outbox.store.baseline import Baseline, Summary, restart_cursor


@click.command()
@click.option("--all", "everything", is_flag=True, help="Every row that is committed now.")
@click.option(
    "--up-to",
    type=click.IntRange(-(2**63), 2**63 - 1),
    metavar="ORDER_VALUE",
    help="Rows up to and including this value of the order column, and those that have none.",
)
@click.option(
    "--before",
    type=datetime.fromisoformat,
    metavar="TIME",
    help="Rows created before this ISO 8601 time. Without a zone, it is in outbox.time_zone.",
)
@click.option(
    "--slot", metavar="NAME", help="First wait until this replication slot, such as Debezium's, has the rows."
)
@click.option("--timeout", type=DurationType(), default="5m", help="How long to wait for the slot.")
@click.option(
    "--restart",
    is_flag=True,
    help='With after_publish = "leave": count every row as unpublished again instead.',
)
@click.option("--reason", help="For the audit log.")
@outbox_option
@execute_option
@json_option
def baseline(
    everything: bool,
    up_to: int | None,
    before: datetime | None,
    slot: str | None,
    timeout: float,
    restart: bool,
    reason: str | None,
    execute: bool,
    as_json: bool,
) -> None:
    """Mark an adopted table's history as already published.

    Only rows that are committed when the command begins are marked, whatever their order value. Run it while
    the previous publisher still runs, and before the relay's first publisher does.
    """
    bounded = up_to is not None or before is not None
    if restart:
        if everything or bounded or slot:
            raise click.UsageError("--restart cannot go with --all, --up-to, --before or --slot.")
        _restart(reason, execute, as_json)
        return
    if everything and bounded:
        raise click.UsageError("--all cannot go with --up-to or --before.")
    if not (everything or bounded or slot):
        raise click.UsageError("Say which rows are history: --up-to, --before, --slot or --all.")

    def work(db: RelayDatabase) -> object:
        history = Baseline(db.conn, db.settings, up_to, before, slot)
        summary = history.summary()
        if execute:
            with progress() as bar:
                task = bar.add_task(escape(f"History of {summary.outbox}"), total=summary.rows)
                summary = history.execute(reason, timeout, lambda rows: bar.advance(task, rows))
        if not as_json:
            _report(summary, execute)
        return {**asdict(summary), "executed": execute}

    with closing(main_database(no_timeout=True)) as whole:
        if up_to is not None and len(whole.tenants) > 1:
            raise click.UsageError("Each outbox has its own order values. Give --up-to with --outbox.")
        on_each_outbox(whole, work, as_json=as_json)
    if not (execute or as_json):
        say_preview()


def _restart(reason: str | None, execute: bool, as_json: bool) -> None:
    """Of many outboxes, it restarts only those that have stopped, or the one that is named."""

    def work(db: RelayDatabase) -> object:
        is_one_of_all = db.settings.outbox.tables and not db.settings.chosen_outbox
        if is_one_of_all and db.outbox and not db.outbox.sequence_went_back():
            return None
        summary = restart_cursor(db.conn, db.settings, reason, execute=execute)
        if not as_json:
            verb = "will" if execute else "would"
            say(f"All {summary.left:,} row(s) of {summary.outbox} {verb} be sent. Sinks drop repeats.")
        return {**asdict(summary), "executed": execute}

    with closing(main_database(no_timeout=True)) as whole:
        on_each_outbox(whole, work, as_json=as_json)
    if not (execute or as_json):
        say_preview()


def _report(summary: Summary, executed: bool) -> None:
    fate = {"mark": "marked as published", "delete": "deleted", "leave": "counted as published"}[
        summary.action
    ]
    say(f"{summary.rows:,} row(s) of {summary.outbox} {'were' if executed else 'would be'} {fate}, unsent.")
    if summary.newest_order is not None:
        say(f"Highest order value among them: {summary.newest_order}")
    if summary.newest_time:
        say(f"Newest among them: {summary.newest_time.isoformat(' ', 'seconds')}")
    say(f"{summary.left:,} other row(s) are left for the relay to publish.")
