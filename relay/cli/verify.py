"""`relay verify`: prints the differences between outboxes, topics and sinks."""

from dataclasses import asdict, astuple
from datetime import datetime

import click
from rich.markup import escape

from relay.cli.databases import (
    all_databases,
    kafka_settings,
    require_span,
    say_unreachable,
    since_option,
    text,
    until_option,
    with_option,
)
from relay.cli.output import exit_for_attention, json_option, progress, say, say_json, say_table
from relay.ops.verify import Reconciliation, Scope, Verifier


@click.command()
@with_option
@since_option
@until_option
@click.option(
    "--topic", "topics", multiple=True, type=text, help="Only this topic or pattern; may be repeated."
)
@click.option(
    "--limit",
    type=click.IntRange(0),
    default=20,
    show_default=True,
    help="Events listed for each kind of fault.",
)
@json_option
def verify(
    others: tuple[str, ...],
    since: datetime | None,
    until: datetime | None,
    topics: tuple[str, ...],
    limit: int,
    as_json: bool,
) -> None:
    """Reconcile outbox, topics and sinks, and list what is missing, repeated or out of order.

    It only reads, and may run beside the daemons. Exits 3 on a fault. A repeat in a topic is listed, and is none.
    """
    require_span(since, until)
    with all_databases(others) as databases, progress() as bar:
        task = bar.add_task("Connecting", total=None)
        report = Verifier(
            databases,
            kafka_settings(databases),
            Scope(since, until, topics),
            limit=limit,
            report=lambda stage, done, total: bar.update(
                task, description=escape(stage), completed=done, total=total
            ),
        ).run()
    if as_json:
        say_json({"ok": report.ok, **asdict(report)})
    else:
        _print(report)
    if not report.ok:
        exit_for_attention()


def _print(report: Reconciliation) -> None:
    places = {
        "outbox": {
            "published": report.published,
            "pending": report.pending,
            "unverifiable": report.unverifiable,
        },
        "topics": {"found": report.in_topics, "not_in_outbox": report.not_in_outbox},
        **{f"sink {sink.name} in {sink.database}": sink.events for sink in report.sinks},
    }
    rows = [
        (
            place,
            ", ".join(f"{count:,} {state.replace('_', ' ')}" for state, count in counts.items() if count)
            or "none",
        )
        for place, counts in places.items()
    ]
    say_table(["Where", "Events"], rows)
    for faults in report.faults:
        allowed = " (allowed: sinks drop repeats)" if faults.allowed else ""
        say(f"\n{faults.count:,} {faults.kind.replace('_', ' ')} in {faults.where}{allowed}")
        if faults.listed:
            say_table(["Topic", "Event", "Aggregate", "Detail"], [astuple(fault) for fault in faults.listed])
        if faults.count > len(faults.listed):
            say(f"And {faults.count - len(faults.listed):,} more. --limit lists more.")
    say("")
    for note in report.notes:
        say(note)
    say_unreachable(report.unreached)
    if report.ok:
        say("No event is missing, doubled or out of order.")
    elif any(faults.kind == "missing" for faults in report.faults):
        say("`relay trace ID` follows an event, and `relay replay ID` publishes it again.")
