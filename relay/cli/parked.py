"""`relay parked`: lists, shows, retries and discards parked events."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any, BinaryIO

import click

from relay.cli.causes import cause_lines
from relay.cli.common import load_settings, outbox_side_option
from relay.cli.output import (
    execute_option,
    json_option,
    say,
    say_json,
    say_preview,
    say_table,
    span,
)
from relay.config import limits
from relay.errors import RelayError
from relay.errors.text import one_line
from relay.ops.causes import Cause
from relay.ops.parked import Entry, Parked, causes_among, retry_command
from relay.postgres.connection import connect

_SHOWN = 50
_FAILURES_SHOWN = 10
_FILTERS = ("ids", "aggregate", "sink", "outbox", "topic", "error")
_NONE = "No parked event matches. See `relay parked list`."


@click.group()
def parked() -> None:
    """Events that failed, in the outbox or in a sink, and the later ones that they hold."""


def _selection(command: Callable[..., Any]) -> Callable[..., Any]:
    options = [
        click.argument("ids", nargs=-1, metavar="[EVENT_ID]..."),
        click.option("--aggregate", metavar="ID", help="Only this aggregate's."),
        click.option("--sink", metavar="NAME", help="Only this sink's."),
        outbox_side_option("Only the outbox's, or those of this one of outbox.tables."),
        click.option("--topic", metavar="TOPIC", help="Only those of this topic or pattern."),
        click.option(
            "--error", metavar="TEXT", help="Only those with this cause, or with this text in their error."
        ),
        click.option("--all", "everything", is_flag=True, help="All of them."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


@contextmanager
def _selected(selection: dict[str, Any], *, needed: bool) -> Iterator[tuple[Parked, list[Entry]]]:
    """Finds the events. It adds `outbox_name` to the selection, and an id that --outbox took for a name."""
    if needed and not (selection["everything"] or _filtered(selection)):
        raise click.UsageError(
            "Say which events: ids, --aggregate, --sink, --outbox, --topic, --error or --all."
        )
    settings = load_settings()
    word, named = settings.chosen_outbox, []
    with connect(settings.database) as conn:
        store = Parked(conn, settings if settings.outbox.tables else settings.choosing(None))
        # Without outbox.tables, --outbox is also a flag, and an event's id may follow it.
        if word is not None and not settings.outbox.tables:
            named = [name for name in store.outbox_names() if word in (name, name.partition(".")[0])]
            if not named:
                selection["ids"], word = (word, *selection["ids"]), None
        selection["outbox_name"] = word
        entries = store.find(**{name: selection[name] for name in _FILTERS}, only_outboxes=named)
        try:
            if needed and (unknown := set(selection["ids"]) - {entry.event_id for entry in entries}):
                raise RelayError(
                    f"Not parked or held: {', '.join(sorted(unknown))}.", fix="See `relay parked list`."
                )
            yield store, entries
        finally:
            _say_failures(store)


def _say_failures(store: Parked) -> None:
    lines = [
        f"Outbox {name} cannot be used, so its parked events can only be listed and retried: {error}"
        for name, error in store.failures.texts().items()
    ]
    for line in lines[:_FAILURES_SHOWN]:
        click.echo(one_line(line), err=True)
    if rest := lines[_FAILURES_SHOWN:]:
        click.echo(f"And {len(rest):,} more. `relay doctor` checks them all.", err=True)


@parked.command("list")
@_selection
@json_option
def list_(as_json: bool, **selection: Any) -> None:
    """List parked and held events: the causes, then each event and what frees it."""
    with _selected(selection, needed=False) as (_, entries):
        if as_json:
            say_json([entry.public() for entry in entries])
        elif entries:
            _print(entries, lambda cause: _retry_of(cause, selection))
            for entry in [entry for entry in entries[:_SHOWN] if entry.blocks][:5]:
                say(f"Once the cause is fixed: {entry.fix}")
        else:
            say(_NONE if _filtered(selection) else "Nothing is parked.")


@parked.command()
@_selection
@json_option
def show(as_json: bool, **selection: Any) -> None:
    """Show events whole, with their errors."""
    with _selected(selection, needed=True) as (store, entries):
        contents, tracebacks = store.contents(entries), store.tracebacks(entries)
        whole = [{**e.public(), "traceback": tracebacks.get(e), "content": contents.get(e)} for e in entries]
    if as_json:
        say_json(whole)
        return
    if not whole:
        say(_NONE)
    for fields in whole:
        content, traceback = fields.pop("content"), fields.pop("traceback")
        assert content is None or isinstance(content, dict)
        lines = [one_line(f"{name}: {value}") for name, value in fields.items() if value is not None]
        lines += [
            one_line(f"  {name}: {value}") for name, value in (content or {}).items() if value is not None
        ]
        if traceback:  # behind a margin, so that no line of a message can pass for a field
            lines += ["traceback:", *(one_line(f"  | {line}") for line in str(traceback).split("\n"))]
        say("\n".join(lines) + "\n")


@parked.command()
@_selection
@click.option("--payload", type=click.File("rb"), help="A file with a corrected payload, or - for stdin.")
def retry(payload: BinaryIO | None, **selection: Any) -> None:
    """Ask a daemon to try parked events again. The events that they hold follow."""
    with _selected(selection, needed=True) as (store, entries):
        if payload is None and selection["ids"]:
            for entry in entries:
                if entry.state == "held" and entry.fix and entry.blocked_by not in selection["ids"]:
                    raise RelayError(
                        one_line(f"{entry.event_id} is only held. Retry the event before it: {entry.fix}")
                    )
        chosen = _chosen(entries, selection)
        if payload and len(chosen) != 1:
            raise RelayError(
                f"--payload corrects one event, and {len(chosen)} match.",
                fix="Give its id, and --sink or --outbox.",
            )
        if payload:
            asked = int(store.correct(chosen[0], payload.read(limits.EVENT_BYTES + 1)))
        else:
            asked = store.retry([entry for entry in chosen if entry.blocks])
    say(
        f"Asked for a retry of {asked} event(s). A running daemon does it within seconds." if asked else _NONE
    )


@parked.command()
@_selection
@click.option("--reason", help="For the audit log. Without it, the event's error.")
@execute_option
def discard(reason: str | None, execute: bool, **selection: Any) -> None:
    """Move parked events to the audit log, and so release the ones that they hold.

    A held event is discarded only if it is named by its id.
    """
    with _selected(selection, needed=True) as (store, entries):
        chosen = _chosen(entries, selection)
        if not chosen:
            say(_NONE)
        elif not execute:
            _print(chosen)
            say(f"{len(chosen)} event(s) would move to the audit log, and never take effect.")
            say_preview()
        else:
            say(f"Discarded {store.discard(chosen, reason)} event(s). The audit log has them.")
            if left := sum(map(store.has_failed, chosen)):
                raise RelayError(
                    f"{left} event(s) are in an outbox that cannot be used, and may be left.",
                    fix="Run `relay doctor`, and then this again.",
                )


def _filtered(selection: dict[str, Any]) -> bool:
    return any(selection[name] not in (None, False, ()) for name in _FILTERS)


def _retry_of(cause: Cause, selection: dict[str, Any]) -> str | None:
    """The command that retries what a listing counted under this cause, if one command picks just those events."""
    if cause.count == 1 or selection["ids"] or selection["error"] not in (None, cause.cause):
        return None
    words = ["--outbox", *filter(None, [selection["outbox_name"]])] if selection["outbox"] else []
    for name in ("sink", "topic", "aggregate"):
        words += [] if selection[name] is None else [f"--{name}", selection[name]]
    return f"once it is fixed: {retry_command(*words, '--error', cause.cause)}"


def _chosen(entries: list[Entry], selection: dict[str, Any]) -> list[Entry]:
    return entries if selection["ids"] else [entry for entry in entries if entry.blocks]


def _print(entries: list[Entry], command: Callable[[Cause], str | None] = lambda _: None) -> None:
    for line in cause_lines(causes_among(entries), command):
        say(line)
    now = datetime.now(UTC)
    rows = [
        (
            e.state,
            f"{e.side} {e.name}",
            e.topic,
            e.aggregate_id,
            e.event_id,
            span((now - e.since).total_seconds()),
            _why(e, now),
        )
        for e in entries[:_SHOWN]
    ]
    cells = [[one_line(cell or "") for cell in row] for row in rows]
    say_table(["State", "In", "Topic", "Aggregate", "Event", "For", "Why"], cells)
    if len(entries) > _SHOWN:
        say(f"And {len(entries) - _SHOWN} more. --json lists them all.")


def _why(entry: Entry, now: datetime) -> str:
    if entry.error is None:
        return "being released"
    if entry.state == "held":
        return f"behind {entry.blocked_by or 'an event without an id'}"
    then = "waits for an operator"
    if entry.retry_at:
        then = f"next in {span(max((entry.retry_at - now).total_seconds(), 0))}"
    tries = "not parked" if entry.state == "waiting" else f"{entry.attempts} tries"
    return f"{entry.error} [{tries}; {then}]"
