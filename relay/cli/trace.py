from dataclasses import asdict
from datetime import datetime

import click

from relay.cli.common import DurationType
from relay.cli.output import exit_for_attention, json_option, progress, say, say_json, say_table
from relay.cli.sites import all_sites, kafka_settings, say_unreached, since_option, text, with_option
from relay.ops.journey import Journey, Stay
from relay.ops.trace import Trace, Tracer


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
@json_option
def trace(
    term: str, others: tuple[str, ...], since: datetime | None, limit: int, timeout: float, as_json: bool
) -> None:
    """Follow an event or an aggregate through outbox, topic and sinks, and name what blocks it.

    --since shortens the search in Kafka. Exits 3 if something blocks, or if nothing is found.
    """
    with all_sites(others) as sites, progress() as bar:
        task = bar.add_task("Searching", total=None)
        found = Tracer(
            sites,
            kafka_settings(sites),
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
    sinks = list(dict.fromkeys(stay.where for event in found.events for stay in event.sinks))
    for topic, aggregate in dict.fromkeys((event.topic, event.aggregate_id) for event in found.events):
        rows = [_row(e, sinks) for e in found.events if (e.topic, e.aggregate_id) == (topic, aggregate)]
        headings = ["Sequence", "Event", "Type", "Created", "Outbox", "Partition@offset", *sinks]
        say_table(headings, rows, f"{aggregate or 'No aggregate'} in {topic}")
        say("")
    if not found.events:
        say(f"No event or aggregate {found.term} was found. Name other databases with --with.")
    blockers = dict.fromkeys(blocker for event in found.events for blocker in event.blockers)
    for blocker in blockers:
        say(f"Blocked at {blocker.where}: {blocker.why}\n  {blocker.fix}")
    if found.events and not (blockers or found.unreached):
        say(
            "Nothing blocks it."
            if sinks
            else "Nothing blocks it. Name a sink's database with --with to see more."
        )
    for note in found.notes:
        say(note)
    say_unreached(found.unreached)


def _row(event: Journey, sinks: list[str]) -> list[object]:
    stays = {stay.where: stay for stay in event.sinks}
    positions = ", ".join(f"{record.partition}@{record.offset}" for record in event.records)
    fields = [event.sequence, event.event_id, event.event_type, event.created_at]
    return [
        *fields,
        _state(event.outbox, event),
        positions,
        *(_state(stays.get(sink), event) for sink in sinks),
    ]


def _state(stay: Stay | None, event: Journey) -> str:
    if stay and stay.at and event.created_at:
        return f"{stay.state} {(stay.at - event.created_at).total_seconds():+,.2f}s"
    return stay.state if stay else ""
