"""Follows one event, or one aggregate's events, through outboxes, topics and sinks."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial

import psycopg

from relay.config import Settings
from relay.formats import Converter
from relay.inbox.consumer.records import Received
from relay.kafka.cluster import Cluster, Partition, offsets_at, partitions_of, stable_ends
from relay.kafka.groups import members_of
from relay.kafka.partitioner import java_partition
from relay.maintenance.database import KnownSink
from relay.ops.database import RelayDatabase
from relay.ops.findings import LOCKED_FIX, NOT_MOVED, gap_command, start_command, waiting_fix
from relay.ops.parked import Parked, outbox_selector
from relay.ops.records import (
    CLOCK_SLACK,
    as_read_by,
    decoded_payload,
    is_of_another_outbox,
    scan_events,
    unwrapped_key,
)
from relay.ops.scheduled import ScheduledEvent, find_scheduled
from relay.ops.sink_lookup import find_in_sink, ids_of_aggregate
from relay.ops.traced_event import Blocker, EventStatus, RecordPosition, TracedEvent
from relay.ops.unreachable import Unreachable, noting_unreachable, read_each_outbox
from relay.outbox.delivery.encoder import key_converter
from relay.outbox.store import Store
from relay.outbox.store.history import History, Search, TracedRow

_MOST_POSITIONS = 20
_LONGEST_PAYLOAD = 2000
_NO_TIME = datetime.min.replace(tzinfo=UTC)
_SHARED_IDS = (
    "Several outboxes have an event with the same id, and only the first is shown: choose one with --outbox. "
    "A sink that reads them all applies only one."
)


@dataclass
class Trace:
    """The result of a search. Its fields are keys of `relay trace --json`."""

    term: str
    events: list[TracedEvent] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    unreached: list[Unreachable] = field(default_factory=list)


class Tracer:
    """Searches databases and Kafka for an event id or an aggregate id.

    `seconds` bounds each search that no index serves. Only the newest `limit` events are kept.
    """

    def __init__(
        self,
        databases: Sequence[RelayDatabase],
        kafka: Settings,
        term: str,
        *,
        limit: int = 50,
        seconds: float = 60,
        since: datetime | None = None,
        report: Callable[[int, int], None] = lambda _done, _total: None,
    ) -> None:
        self._databases, self._kafka, self._cluster = databases, kafka, Cluster(kafka)
        self._term, self._limit, self._seconds, self._since, self._report = (
            term,
            limit,
            seconds,
            since,
            report,
        )
        self._trace = Trace(term)
        self._events: dict[str, TracedEvent] = {}
        self._sinks: list[tuple[RelayDatabase, KnownSink]] = []
        self._pins: dict[str, int] = {}
        self._sources: dict[str, RelayDatabase] = {}  # the database whose outbox has each event
        self._aliases: dict[tuple[str, str], str] = {}  # an event's id at a sink that takes it from elsewhere
        self._members: dict[str, int] = {}
        self._key_converters: list[Converter] = []
        self._searched_whole = False
        self._chosen: str | None = None  # by --outbox

    def run(self) -> Trace:
        """Searches schedules, outboxes, topics and sinks in turn, so an event that moves meanwhile is still found."""
        trace, waiting = self._trace, []
        for db in self._databases:
            with noting_unreachable(db.name, trace.unreached):
                self._chosen = self._chosen or db.chosen_tenant()
                waiting += self._from_schedule(db)
        if not any(event.event_id == self._term and not event.blockers for event in waiting):
            self._follow()
        trace.events += [e for e in waiting if e.blockers or e.event_id not in self._events]
        return trace

    def _from_schedule(self, db: RelayDatabase) -> list[TracedEvent]:
        found: dict[int, ScheduledEvent] = {}
        whole, outboxes = db.unchosen(), [self._chosen] if self._chosen else []
        for column in ("event_id", "schedule_key", "aggregate_id"):
            events = find_scheduled(whole, self._limit + 1, {column: [self._term], "outbox": outboxes})
            found |= {event.id: event for event in events}
        if len(found) > self._limit:
            self._trace.notes.append(f"Only the next {self._limit} scheduled events are shown.")
        soonest = sorted(found.values(), key=lambda event: (event.due, event.id))[: self._limit]
        return [_as_traced(db, event) for event in soonest]

    def _follow(self) -> None:
        trace = self._trace
        for db in self._databases:
            with noting_unreachable(db.name, trace.unreached):
                self._sinks += [(db, sink) for sink in db.sinks().values()]
                self._pins |= {topic: count for topic, _, count, _ in db.pins()}
                self._from_outboxes(db)
        # A sink does not know which outbox an event came from.
        if not (
            self._chosen or any(e.outbox and e.outbox.state == "published" for e in self._events.values())
        ):
            for db, sink in self._sinks:
                with noting_unreachable(db.name, trace.unreached):
                    self._from_sink(db, sink)
        with noting_unreachable("kafka", trace.unreached):
            self._from_topics()
            self._members = {sink.group: members_of(self._cluster, sink.group) for _, sink in self._sinks}
        trace.events = [event for _, event in self._newest(self._limit)]
        if len(self._events) > self._limit:
            trace.notes.append(f"Only the newest {self._limit} events are shown. --limit shows more.")
        for db, sink in self._sinks:
            with noting_unreachable(db.name, trace.unreached):
                self._at_sink(db, sink)
        for event in trace.events:
            self._check_publication(event)

    def _newest(self, count: int) -> list[tuple[str, TracedEvent]]:
        """In outbox order. The order values of different tenants say nothing of which event is newer."""
        found = sorted(self._events.items(), key=lambda item: item[1].sort_key())
        if len({event.table for _, event in found} - {None}) < 2:
            return found[-count:]
        by_time = sorted(found, key=lambda item: item[1].created_at or _NO_TIME)
        return sorted(by_time[-count:], key=lambda item: item[1].sort_key())

    def _from_outboxes(self, db: RelayDatabase) -> None:
        """Of many, each is first asked for an event id. That takes an index, and an aggregate the whole table."""
        searches: list[list[Search]] = (
            [["by_id"], ["by_aggregate"]] if db.tenants[1:] else [["by_id", "by_aggregate"]]
        )
        for ways in searches:
            known = len(self._sources)
            read_each_outbox(db, self._trace.unreached, partial(self._from_outbox, db, ways), self._chosen)
            if len(self._sources) > known:
                return

    def _from_outbox(self, db: RelayDatabase, ways: list[Search], outbox: Store) -> None:
        if "by_id" in ways and (convert := key_converter(db.settings.outbox, outbox.mapping.columns)):
            self._key_converters.append(convert)
        history, table = History(outbox), outbox.name if db.settings.outbox.tables else None

        def rows(how: Search) -> list[TracedRow]:
            with db.bounded(self._seconds):
                return history.search(how, self._term, self._limit + 1)

        try:
            found = next(filter(None, map(rows, ways)), [])
        except psycopg.errors.QueryCanceled:
            self._trace.notes.append(
                f"Only the unpublished rows of {outbox.name} were searched. Raise --timeout."
            )
            found = rows("pending")
        for order, id, kind, aggregate, topic, created_at, state, published_at, hold in found:
            status = EventStatus(db.name, f"outbox {outbox.name}", state, published_at)
            event = TracedEvent(id or "", kind, aggregate, topic, order, created_at, status, table=table)
            key = id or f"\0{table} {order}"
            if table and (other := self._events.get(key)) and other.table not in (None, table):
                if _SHARED_IDS not in self._trace.notes:
                    self._trace.notes.append(_SHARED_IDS)
                continue
            self._events[key], self._sources[id or ""] = event, db
            if hold:
                _hold_in_outbox(db, event, status, *hold)
            elif state == "pending":
                why = "it is not published yet, and nothing holds it. Does a publisher run?"
                event.blockers.append(Blocker(status.where, why, db.command("publish")))
        if "by_id" not in ways:  # the rest was done with that search
            return
        with db.bounded(self._seconds):
            discarded = history.discarded(self._term, self._limit + 1)
        for id, kind, aggregate, topic, at, reason in discarded:
            status = EventStatus(db.name, f"outbox {outbox.name}", "discarded", at, reason)
            self._events.setdefault(id, TracedEvent(id, kind, aggregate, topic, outbox=status, table=table))

    def _keys_of(self, aggregate: str) -> set[bytes]:
        """The record keys that an aggregate has under each outbox's `key_format`."""
        plain = aggregate.encode()
        return {plain, *filter(None, (convert(plain) for convert in self._key_converters))}

    def _from_sink(self, db: RelayDatabase, sink: KnownSink) -> None:
        """Finds events through a sink, for when no outbox has them any more."""
        found = find_in_sink(db, sink.name, [self._term])
        if not found and self._term not in self._events:
            try:
                # A sink stores the key as it is, unless its format decodes keys.
                keys = [key.decode() for key in self._keys_of(self._term)]
                ids = ids_of_aggregate(db, sink.name, keys, self._limit + 1, self._seconds)
                found = find_in_sink(db, sink.name, ids)
            except psycopg.errors.QueryCanceled:
                self._trace.notes.append(f"Sink {sink.name} was not searched by aggregate. Raise --timeout.")
        for id, row in found.items():
            if not sink.settings.event_id:
                aggregate = row.aggregate_id if id == self._term else self._term
                self._events.setdefault(id, TracedEvent(id, row.event_type, aggregate, row.topic))

    def _from_topics(self) -> None:
        events = list(self._events.values())
        named = {event.topic for event in events if event.topic}
        by_id = self._term in self._events
        others = (
            set()
            if by_id
            else {
                *self._pins,
                *(topic for _, sink in self._sinks for topic in sink.describe_topics(self._cluster)),
            }
        )
        published = [e for e in events if e.outbox and e.outbox.state == "published"]
        topics = self._cluster.describe(named if published else named | others)
        partitions = partitions_of(topics)
        ends, hidden = stable_ends(self._cluster, partitions)
        self._trace.notes += [
            f"A transaction stays open in {name}, and the records after it were not searched."
            for name in sorted(hidden)
        ]
        times = [event.created_at for event in events if event.created_at]
        # The outbox has all the events, unless it deletes them.
        complete = (published or by_id) and times and len(times) == len(events)
        since = self._since or (min(times) - CLOCK_SLACK if complete else None)
        starts = offsets_at(self._cluster, ends, since) if since else self._cluster.start_offsets(partitions)

        aggregates = {e.aggregate_id for e in events if e.aggregate_id} or {self._term}
        keys = {key for aggregate in aggregates for key in self._keys_of(aggregate)}
        likely = {
            (topic, java_partition(key, count))
            for topic, info in topics.items()
            for count in {info.partitions, self._pins.get(topic, 0)} - {0}
            for key in keys
        }
        deadline = time.monotonic() + self._seconds
        for chosen in (likely & ends.keys(), ends.keys() - likely):
            if not self._search({p: range(starts[p], ends[p]) for p in chosen}, deadline):
                self._trace.notes.append("Kafka was searched only in part. Raise --timeout, or give --since.")
                return
            sent = [e for e in self._events.values() if not e.outbox or e.outbox.state == "published"]
            if self._events and all(event.records for event in sent):
                break
        self._searched_whole = self._since is None and not hidden

    def _search(self, stretches: dict[Partition, range], deadline: float) -> bool:
        total, term = sum(map(len, stretches.values())), self._term
        with closing(scan_events(self._kafka, stretches)) as records:
            for count, record in enumerate(records):
                aggregate = term if record.aggregate_id == term else self._aggregate_of(record)
                is_wanted = record.id in self._events or term in (record.id, aggregate)
                if is_wanted and not is_of_another_outbox(record, self._chosen):
                    self._note_record(record, aggregate)
                if count % 1000 == 0:
                    self._report(count, total)
                    if time.monotonic() > deadline:
                        return False
        return True

    def _aggregate_of(self, record: Received) -> str | None:
        with noting_unreachable("schema registry", self._trace.unreached):
            return unwrapped_key(record, self._kafka.registry)
        return record.aggregate_id

    def _decode(self, record: Received) -> str | None:
        """As a sink of its topic does, or else by the registry."""
        readers = [(s.settings, db.settings.registry) for db, s in self._sinks if s.reads(record.topic)]
        with noting_unreachable("schema registry", self._trace.unreached):
            for sink, registry in [*readers, (None, self._kafka.registry)]:
                if payload := decoded_payload(sink, registry, record):
                    return payload[:_LONGEST_PAYLOAD] + "..." * (len(payload) > _LONGEST_PAYLOAD)
        return None

    def _note_record(self, record: Received, aggregate: str | None) -> None:
        new = TracedEvent(record.id, record.type, aggregate, record.topic)
        event = self._events.setdefault(record.id, new)
        if not event.outbox:
            event.table = event.table or record.headers.get("outbox")
        if event.sequence is None:
            event.sequence, event.created_at = record.sequence, record.occurred_at
        if not event.records:
            event.decoded = self._decode(record)
        if len(event.records) < _MOST_POSITIONS:
            at = datetime.fromtimestamp(min(max(record.timestamp / 1000, 0), 2**35), UTC)
            event.records.append(RecordPosition(record.topic, record.partition, record.offset, at))
        for db, sink in self._sinks:
            if sink.settings.event_id:
                as_read = as_read_by(sink.settings, db.settings.registry, record)
                self._aliases.setdefault((sink.name, record.id), as_read.id)
        if len(self._events) > 4 * self._limit + 1000:
            self._events = dict(self._newest(self._limit + 1))
            self._aliases = {key: alias for key, alias in self._aliases.items() if key[1] in self._events}

    def _at_sink(self, db: RelayDatabase, sink: KnownSink) -> None:
        events = {self._aliases.get((sink.name, e.event_id), e.event_id): e for e in self._trace.events}
        found = find_in_sink(db, sink.name, list(events))
        held = [id for id, row in found.items() if row.state == "held"]
        entries = Parked(db.conn, db.settings).find(held, sink=sink.name) if held else []
        aside = {entry.event_id: entry for entry in entries}
        for id, event in events.items():
            if id not in found and not sink.reads(event.topic):
                continue
            status = EventStatus(db.name, f"sink {sink.name}", "not yet")
            event.sinks.append(status)
            if id in found:
                status.state, status.at = found[id][:2]
            elif not sink.wants(event.event_type):
                status.state = "filtered"
            elif event.records:
                self._explain_absence(db, sink, event, status)
            elif not (
                event.outbox and event.outbox.state in ("pending", "parked", "held", "waiting", "locked")
            ):
                status.state = "absent"
            if entry := aside.get(id):
                status.state, status.detail = entry.state, entry.error
                if entry.fix:
                    why = f"{entry.blocked_by or id} is parked: {entry.error}"
                    event.blockers.append(Blocker(status.where, why, db.with_prefix(entry.fix)))

    def _explain_absence(
        self, db: RelayDatabase, sink: KnownSink, event: TracedEvent, status: EventStatus
    ) -> None:
        record = event.records[0]
        stored = sink.offsets.get((record.topic, record.partition))
        if stored and record.offset < stored.offset:
            if record.offset < db.sinks()[sink.name].offsets[record.topic, record.partition].pruned_below:
                status.state = "pruned"
                return
            status.state = "missing"
            why = "the sink is past this record and does not have it: it began later, or its offsets were moved on"
            source = self._sources.get(event.event_id)
            fix = _replay(source, event) if source else db.command("offsets", "show", sink.name)
        elif stored and stored.gap:
            why, fix = (
                f"partition {record.partition} is stopped: {stored.gap}",
                gap_command(db, sink.name, record.topic, record.partition),
            )
        elif self._members.get(sink.group) == 0:
            why, fix = f"group {sink.group} has no member", start_command(db, sink.name)
        else:
            why, fix = f"the sink is behind in partition {record.partition}", db.command("status")
        event.blockers.append(Blocker(status.where, why, fix))

    def _check_publication(self, event: TracedEvent) -> None:
        status = event.outbox
        if status and status.state == "published" and self._searched_whole and not event.records:
            if event.sinks and all(sink.state != "absent" for sink in event.sinks):
                return
            why = "it is marked published, and Kafka does not have it: it has expired, or was lost or never sent"
            fix = _replay(self._sources[event.event_id], event)
            event.blockers.append(Blocker(f"topic {event.topic}", why, fix))


def _replay(db: RelayDatabase, event: TracedEvent) -> str:
    return db.command_on(event.table or "", ["replay", event.event_id])


def _as_traced(db: RelayDatabase, found: ScheduledEvent) -> TracedEvent:
    status = EventStatus(db.name, f"outbox {found.outbox}", found.state, detail=found.error)
    event = TracedEvent(
        found.event_id or "", found.event_type, found.aggregate_id, found.topic, outbox=status, due=found.due
    )
    event.table = found.outbox if db.settings.outbox.tables else None
    if found.state != "scheduled":
        why = (
            f"a scheduled event could not be inserted: {found.error}"
            if found.error
            else f"a scheduled event is overdue: {NOT_MOVED}"
        )
        event.blockers.append(Blocker(status.where, why, db.command("scheduled", "list", "--overdue")))
    return event


def _hold_in_outbox(
    db: RelayDatabase,
    event: TracedEvent,
    status: EventStatus,
    state: str,
    error: str,
    head: str | None,
    is_head: str,
) -> None:
    status.state, status.detail = "held" if state == "parked" and is_head != "true" else state, error
    if state == "parked":
        which = (
            ["--", head] if head and head.startswith("-") else [head or f"--aggregate={event.aggregate_id}"]
        )
        why = f"{head or 'an event without an id'} is parked: {error}"
        fix = db.command("parked", "retry", *outbox_selector(db.settings, event.table or ""), *which)
    else:
        why, fix = error, LOCKED_FIX if state == "locked" else waiting_fix(db, event.topic or "", error)
    event.blockers.append(Blocker(status.where, why, fix))
