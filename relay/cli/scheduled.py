"""`relay scheduled`: lists and cancels the events that wait for their time."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict

import click

from relay.cli.databases import main_database, text
from relay.cli.output import (
    execute_option,
    exit_for_attention,
    json_option,
    one_line,
    say,
    say_json,
    say_preview,
    say_table,
)
from relay.errors import RelayError
from relay.ops.scheduled import ScheduledEvent, cancel, find_scheduled

_outbox_option = click.option("--outbox", type=text, metavar="SCHEMA.TABLE", help="Only this outbox's.")
_aggregate_option = click.option(
    "--aggregate", "aggregates", type=text, multiple=True, metavar="ID", help="Only this aggregate's."
)
_keys_argument = click.argument("keys", type=text, nargs=-1, metavar="[SCHEDULE_KEY]...")


@click.group()
def scheduled() -> None:
    """Look at the events that wait for their time, and cancel them."""


@scheduled.command("list")
@_keys_argument
@_aggregate_option
@_outbox_option
@click.option("--overdue", is_flag=True, help="Only those whose time has come.")
@click.option("--limit", type=click.IntRange(1, 1_000_000), default=100, show_default=True)
@json_option
def list_(
    keys: tuple[str, ...],
    aggregates: tuple[str, ...],
    outbox: str | None,
    overdue: bool,
    limit: int,
    as_json: bool,
) -> None:
    """List scheduled events, the soonest first."""
    with closing(main_database()) as db:
        found = find_scheduled(
            db, limit + 1, {"schedule_key": keys, "aggregate_id": aggregates}, outbox=outbox, overdue=overdue
        )
    if as_json:
        say_json([asdict(event) for event in found[:limit]])
    elif found:
        _print(found[:limit])
    else:
        say("No scheduled event matches.")
    if len(found) > limit:
        click.echo(f"There are more than {limit}. Raise --limit to see them.", err=True)


@scheduled.command("cancel")
@_keys_argument
@click.option(
    "--id",
    "ids",
    type=click.IntRange(1, 2**63 - 1),
    multiple=True,
    metavar="N",
    help="The Id that `list` shows, for an event without a key.",
)
@_aggregate_option
@_outbox_option
@click.option("--reason", type=text, help="For the audit log.")
@execute_option
@json_option
def cancel_(
    keys: tuple[str, ...],
    ids: tuple[int, ...],
    aggregates: tuple[str, ...],
    outbox: str | None,
    reason: str | None,
    execute: bool,
    as_json: bool,
) -> None:
    """Move scheduled events to the audit log, so that they are never sent.

    Exits 3 if one that was named is not waiting: it may have been sent.
    """
    if sum(map(bool, (keys, ids, aggregates))) != 1:
        raise click.UsageError("Say which events: by their keys, by --id or by --aggregate.")
    with closing(main_database()) as db:
        found = find_scheduled(
            db, None, {"schedule_key": keys, "id": ids, "aggregate_id": aggregates}, outbox=outbox
        )
        if not ids and len(outboxes := sorted({event.outbox for event in found})) > 1:
            raise RelayError(
                f"Events of several outboxes match: {', '.join(outboxes)}.", fix="Choose one with --outbox."
            )
        chosen = cancel(db, found, reason) if execute else found
    lost = {event.id for event in found} - {event.id for event in chosen}

    def name(event: ScheduledEvent) -> object:
        return event.schedule_key if keys else event.id if ids else event.aggregate_id

    complete = set(map(name, chosen)) - {name(event) for event in found if event.id in lost}
    missed = [term for term in (*keys, *ids, *aggregates) if term not in complete]
    if as_json:
        say_json({"executed": execute, "events": [asdict(event) for event in chosen], "not_waiting": missed})
    else:
        if chosen:
            _print(chosen)
            say(f"{len(chosen)} event(s) {'moved' if execute else 'would move'} to the audit log.")
        for term in missed:
            say(one_line(f"{term}: not waiting. It was sent, cancelled or replaced, or never scheduled."))
        if chosen and not execute:
            say_preview()
    if missed:
        exit_for_attention()


def _print(events: Sequence[ScheduledEvent]) -> None:
    rows = [
        (e.id, e.due, e.state, *(one_line(cell or "") for cell in texts))
        for e in events
        for texts in [(e.schedule_key, e.aggregate_id, e.event_type, e.event_id, e.outbox, e.error)]
    ]
    say_table(["Id", "Due", "State", "Key", "Aggregate", "Type", "Event", "Outbox", "Error"], rows)
