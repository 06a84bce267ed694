"""`relay status`: prints the backlog, the lag and what needs attention."""

import json
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import asdict
from datetime import UTC, datetime

import click
from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from relay.cli.causes import cause_lines
from relay.cli.common import DurationType, outbox_option
from relay.cli.databases import main_database
from relay.cli.output import console, exit_for_attention, json_option, say_json, span, table
from relay.errors import RelayError
from relay.kafka.cluster import Cluster
from relay.maintenance.scheduled import MOST_COUNTED
from relay.ops.database import RelayDatabase
from relay.ops.findings import StatusFinding, findings
from relay.ops.status import OutboxStatus, Status, read_status
from relay.ops.unreachable import read_each_outbox
from relay.outbox.store import Store
from relay.outbox.store.deletes import Deletes
from relay.runtime.logs import printable

Reading = tuple[Status, list[StatusFinding]]

_SHOWN = 20


@click.command()
@click.option("--watch", is_flag=True, help="Look again and again, until interrupted.")
@click.option("--interval", type=DurationType(), default="2s", show_default=True, help="Between two looks.")
@click.option(
    "--max-age",
    type=DurationType(),
    default="60s",
    show_default=True,
    help="An event that has waited longer needs attention.",
)
@click.option(
    "--clear-deletes", is_flag=True, help="First clear the warning about rows deleted before they were sent."
)
@outbox_option
@json_option
def status(watch: bool, interval: float, max_age: float, clear_deletes: bool, as_json: bool) -> None:
    """Show what is behind, why, and the command that helps. Exits 3 if something needs attention."""
    with closing(main_database()) as db:
        cluster = Cluster(db.settings)
        if clear_deletes:
            _clear_deletes(db)

        def look() -> Reading:
            db.refresh_tenants()
            now = read_status(db, cluster, max_age)
            if any(missed.server != "kafka" for missed in now.unreached):
                db.close()
            return now, list(findings(db, now, max_age))

        if watch:
            with suppress(KeyboardInterrupt):
                _watch(look, max(interval, 0.1), as_json)
            return
        reading = look()
    if as_json:
        say_json(_public(*reading))
    else:
        console().print(Group(*_parts(*reading)))
    if reading[1]:
        exit_for_attention()


def _clear_deletes(db: RelayDatabase) -> None:
    """Of many outboxes, only those that have the warning get an audit row."""
    if not db.tenants and (db.settings.outbox.is_many or db.outbox is None):
        raise RelayError(f"These settings describe no outbox in {db.name}.", fix="Use its publisher's.")

    def clear(outbox: Store) -> None:
        if (deletes := Deletes(outbox)).count() or not db.tenants[1:]:
            deletes.clear()

    read_each_outbox(db, [], clear)  # the status that follows names those that cannot be read


def _watch(look: Callable[[], Reading], interval: float, as_json: bool) -> None:
    if as_json or not sys.stdout.isatty():
        while True:
            if as_json:
                click.echo(json.dumps(_public(*look()), default=datetime.isoformat))
            else:
                console().print(Group(*_parts(*look()), Text()))
            time.sleep(interval)
    with Live(console=console(), auto_refresh=False) as live:
        while True:
            live.update(Group(*_parts(*look())), refresh=True)
            time.sleep(interval)


def _public(now: Status, found: list[StatusFinding]) -> dict[str, object]:
    attention = [asdict(finding) for finding in found]
    return {"at": datetime.now(UTC).isoformat(), "ok": not found, **asdict(now), "attention": attention}


def _parts(now: Status, found: list[StatusFinding]) -> Iterator[RenderableType]:
    yield Text(printable(f"{now.database} at {datetime.now(UTC):%Y-%m-%d %H:%M:%S} UTC\n"))
    yield from map(Text, cause_lines(now.causes))
    for made in _tables(now):
        yield made
        yield Text()
    for name in now.other_outboxes:
        yield Text(printable(f"The backlog of {name} is not shown. Use its publisher's settings to see it."))
    if not found:
        yield Text("Nothing needs attention.", style="green")
    for finding in _some_of_each_kind(found):
        yield Text.assemble((printable(f"{finding.subject}: "), "bold red"), printable(finding.why))
        yield Text(printable(f"  {finding.fix}"), style="cyan")
    if len(found) > _SHOWN:
        yield Text(f"And {len(found) - _SHOWN} more. --json lists them all.")


def _some_of_each_kind(found: list[StatusFinding]) -> list[StatusFinding]:
    """Those that are printed, in their order. One fault of hundreds of outboxes must not hide another."""
    seen: Counter[tuple[str, str]] = Counter()
    ranked = []
    for place, finding in enumerate(found):
        kind = finding.kind, finding.subject.partition(" ")[0]
        seen[kind] += 1
        ranked.append((seen[kind], place))
    return [found[place] for place in sorted(place for _, place in sorted(ranked)[:_SHOWN])]


def _tables(now: Status) -> Iterator[RenderableType]:
    if now.outboxes:
        yield from _outbox_tables(now)
    if now.scheduled:
        worst = sorted(now.scheduled, key=lambda each: -each.overdue_age)[:_SHOWN]
        yield table(
            ["Outbox", "Scheduled", "Next due", "Overdue", "Oldest", "Failed"],
            [
                (
                    *(s.outbox, _bounded(s.waiting), s.next_due),
                    *(_bounded(s.overdue), _age(s.overdue_age, s.overdue), _bounded(s.failed)),
                )
                for s in worst
            ],
        )
    if now.pins:
        pins = sorted(now.pins, key=lambda pin: not (pin.mismatch or pin.paused))
        rows = [
            (p.topic, p.pinned, _count(p.partitions), "paused" if p.paused else "") for p in pins[:_SHOWN]
        ]
        more = [(f"and {len(pins) - _SHOWN} more", "", "", "")] if len(pins) > _SHOWN else []
        yield table(["Topic", "Pinned", "Partitions", ""], [*rows, *more])
    if now.sinks:
        yield table(
            ["Sink", "Topics", "Members", "Lag", "Oldest", "Parked", "Held", "Gaps"],
            [
                (
                    *(
                        s.name,
                        ", ".join(s.topics),
                        _count(s.members),
                        _count(s.lag),
                        _age(s.oldest_age, s.lag),
                    ),
                    *(_count(s.parked), _count(s.held), sum(bool(part.gap) for part in s.partitions)),
                )
                for s in now.sinks
            ],
        )
    if calling := [(s.name, _count(s.queued), _age(s.queued_age, s.queued)) for s in now.sinks if s.queued]:
        yield table(["Sink", "Queued calls", "Oldest"], calling)
    if now.sagas:
        counted = [(saga.name, saga.running, saga.compensating, saga.stuck) for saga in now.sagas]
        yield table(["Saga", "Running", "Compensating", "Stuck"], counted)


def _outbox_tables(now: Status) -> Iterator[RenderableType]:
    """Of many outboxes, those that are furthest behind, and one row for the rest."""
    waiting: Counter[str] = Counter()
    for stop in now.stops:
        waiting[stop.outbox] += stop.aggregates if stop.state == "waiting" else 0

    def row(name: str, boxes: list[OutboxStatus]) -> list[str]:
        backlog, parked, held, waits = map(
            sum, zip(*((b.backlog, b.parked, b.held, waiting[b.name]) for b in boxes), strict=True)
        )
        age = max((box.oldest_age for box in boxes if box.oldest_age is not None), default=None)
        return [name, _count(backlog), _age(age, backlog), *map(_count, (parked, held, waits))]

    worst = sorted(now.outboxes, key=lambda box: (-(box.oldest_age or 0), -box.backlog))
    rows = [row(box.name, [box]) for box in worst[:_SHOWN]]
    rows += [row(f"and {len(rest)} more", rest)] if (rest := worst[_SHOWN:]) else []
    yield table(["Outbox", "Backlog", "Oldest", "Parked", "Held", "Waiting aggregates"], rows)
    if owners := [box.owner for box in now.outboxes if box.owner]:
        counts = Counter((owner.publisher, owner.alive) for owner in owners)
        yield table(
            ["Owner", "Outboxes" if owners[1:] else "Since", "Alive"],
            [
                (publisher or "none yet", count if owners[1:] else owners[0].since, "yes" if alive else "no")
                for (publisher, alive), count in counts.items()
            ],
        )


def _count(value: int | None) -> str:
    return "?" if value is None else f"{value:,}"


def _bounded(value: int) -> str:
    return _count(value) + "+" * (value >= MOST_COUNTED)


def _age(seconds: float | None, events: int | None) -> str:
    return "" if events == 0 else "?" if seconds is None else span(seconds)
