"""`relay trace`: prints where an event is, and what blocks it."""

from dataclasses import asdict
from datetime import datetime

import click

from relay.cli.common import DurationType, outbox_option
from relay.cli.databases import (
    all_databases,
    kafka_settings,
    say_unreachable,
    since_option,
    text,
    with_option,
)
from relay.cli.output import exit_for_attention, json_option, progress, say, say_json, say_table
from relay.ops.trace import Trace, Tracer
from relay.ops.traced_event import EventStatus, TracedEvent


@click.command()
@click.argument("term", type=text, metavar="EVENT_ID|AGGREGATE_ID")
@with_option
@since_option
@click.option(
    "--limit", type=click.IntRange(1, 10_000), default=50, show_default=True, help="The newest so many."
)
@click.option(
    "--timeout",
    type=DurationType(),
    default="60s",
    show_default=True,
    help="For each search without an index.",
)
@outbox_option
@json_option
def trace(
    term: str, others: tuple[str, ...], since: datetime | None, limit: int, timeout: float, as_json: bool
) -> None:
    """Follow an event or an aggregate through outbox, topic and sinks, and name what blocks it.

    --since shortens the search in Kafka. Exits 3 if something blocks, or if nothing is found.
    """
    with all_databases(others) as databases, progress() as bar:
        task = bar.add_task("Searching", total=None)
        found = Tracer(
            databases,
            kafka_settings(databases),
            term,
            limit=limit,
            seconds=min(max(timeout, 0.1), 86400),
            since=since,
            report=lambda done, total: bar.update(task, completed=done, total=total),
        ).run()
    if as_json:
        say_json(asdict(found))
    else:
        _report(found)
    if found.unreached or not found.events or any(event.blockers for event in found.events):
        exit_for_attention()


def _report(found: Trace) -> None:
    sinks = list(dict.fromkeys(status.where for event in found.events for status in event.sinks))
    written = [event for event in found.events if not event.due]
    for title in dict.fromkeys(map(_title, written)):
        events = [event for event in written if _title(event) == title]
        rows = [_row(event, sinks) for event in events]
        headings = ["Sequence", "Event", "Type", "Created", "Outbox", "Partition@offset", *sinks]
        say_table(headings, rows, title)
        for event in events:
            if event.decoded:
                say(" ".join(f"{event.event_id}: {event.decoded}".splitlines()))
        say("")
    for table in dict.fromkeys(event.table for event in found.events if event.due):
        waiting = [event for event in found.events if event.due and event.table == table]
        rows = [[e.due, e.event_id, e.event_type, e.aggregate_id, _state(e.outbox, e)] for e in waiting]
        title = f"Scheduled for {table}" if table else "Scheduled"
        say_table(["Due", "Event", "Type", "Aggregate", "State"], rows, title)
        say("")
    if not found.events:
        say(f"No event or aggregate {found.term} was found. Name other databases with --with.")
    blockers = dict.fromkeys(blocker for event in found.events for blocker in event.blockers)
    for blocker in blockers:
        say(f"Blocked at {blocker.where}: {blocker.why}\n  {blocker.fix}")
    if found.events and not (blockers or found.unreached):
        say(
            "Nothing blocks it."
            if sinks or not written
            else "Nothing blocks it. Name a sink's database with --with to see more."
        )
    for note in found.notes:
        say(note)
    say_unreachable(found.unreached)


def _title(event: TracedEvent) -> str:
    source = f" of {event.table}" if event.table else ""
    return f"{event.aggregate_id or 'No aggregate'}{source} in {event.topic}"


def _row(event: TracedEvent, sinks: list[str]) -> list[object]:
    statuses = {status.where: status for status in event.sinks}
    positions = ", ".join(f"{record.partition}@{record.offset}" for record in event.records)
    fields = [event.sequence, event.event_id, event.event_type, event.created_at]
    return [
        *fields,
        _state(event.outbox, event),
        positions,
        *(_state(statuses.get(sink), event) for sink in sinks),
    ]


def _state(status: EventStatus | None, event: TracedEvent) -> str:
    if status and status.at and event.created_at:
        return f"{status.state} {(status.at - event.created_at).total_seconds():+,.2f}s"
    return status.state if status else ""
