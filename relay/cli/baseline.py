"""`relay baseline`: marks an adopted table's old rows as published."""

from dataclasses import asdict
from datetime import datetime

import click

from relay.cli.common import DurationType, load_settings
from relay.cli.output import execute_option, json_option, progress, say, say_json, say_preview
from relay.outbox.store.baseline import Baseline, Summary, restart_cursor
from relay.postgres.connection import connect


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
    settings = load_settings()
    with connect(settings.database, no_timeout=True) as conn:
        history = Baseline(conn, settings, up_to, before, slot)
        summary = history.summary()
        if execute:
            with progress() as bar:
                task = bar.add_task(f"History of {summary.outbox}", total=summary.rows)
                summary = history.execute(reason, timeout, lambda rows: bar.advance(task, rows))
    if as_json:
        say_json({**asdict(summary), "executed": execute})
        return
    _report(summary, execute)
    if not execute:
        say_preview()


def _restart(reason: str | None, execute: bool, as_json: bool) -> None:
    settings = load_settings()
    with connect(settings.database, no_timeout=True) as conn:
        summary = restart_cursor(conn, settings, reason, execute=execute)
    if as_json:
        say_json({**asdict(summary), "executed": execute})
        return
    verb = "will" if execute else "would"
    say(f"All {summary.left:,} row(s) of {summary.outbox} {verb} be sent. Sinks drop repeats.")
    if not execute:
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
