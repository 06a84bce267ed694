"""Follows one event, or one aggregate's events, through outboxes, topics and sinks."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from datetime import UTC, datetime

import psycopg

from relay.config import Settings
from relay.formats.connect import Converter
from relay.inbox.consumer.records import Received
from relay.kafka.cluster import Cluster, Partition, offsets_at, partitions_of
from relay.kafka.groups import members_of
from relay.kafka.partitioner import java_partition
from relay.maintenance.site import KnownSink, Site, Unreached, reaching
from relay.ops.findings import LOCKED_FIX, gap_command, start_command, waiting_fix
from relay.ops.journey import Blocker, Journey, Position, Stay
from relay.ops.parked import Parked
from relay.ops.records import CLOCK_SLACK, as_read_by, scan_events, unwrapped_key
from relay.ops.taken import ids_of_aggregate, taken_by
from relay.outbox.delivery.encoder import key_converter
from relay.outbox.store import Store
from relay.outbox.store.history import History, Search, TracedRow

_MOST_POSITIONS = 20


@dataclass
class Trace:
    term: str
    events: list[Journey] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    unreached: list[Unreached] = field(default_factory=list)


class Tracer:
    """`seconds` bounds each search that no index serves, and `limit` the events shown: the newest."""

    def __init__(
        self,
        sites: Sequence[Site],
        kafka: Settings,
        term: str,
        *,
        limit: int = 50,
        seconds: float = 60,
        since: datetime | None = None,
        report: Callable[[int, int], None] = lambda _done, _total: None,
    ) -> None:
        self._sites, self._kafka, self._cluster = sites, kafka, Cluster(kafka)
        self._term, self._limit, self._seconds, self._since, self._report = (
            term,
            limit,
            seconds,
            since,
            report,
        )
        self._trace = Trace(term)
        self._journeys: dict[str, Journey] = {}
        self._sinks: list[tuple[Site, KnownSink]] = []
        self._pins: dict[str, int] = {}
        self._sources: dict[str, Site] = {}  # the database whose outbox has each event
        self._aliases: dict[tuple[str, str], str] = {}  # an event's id at a sink that takes it from elsewhere
        self._members: dict[str, int] = {}
        self._key_converters: list[Converter] = []
        self._searched_whole = False

    def run(self) -> Trace:
        """Goes the way that events go, so one that moves meanwhile is found further on, and never lost."""
        trace = self._trace
        for site in self._sites:
            with reaching(site.name, trace.unreached):
                self._sinks += [(site, sink) for sink in site.sinks().values()]
                self._pins |= {topic: count for topic, _, count, _ in site.pins()}
                if site.outbox:
                    self._from_outbox(site, site.outbox)
        if not any(
            journey.outbox and journey.outbox.state == "published" for journey in self._journeys.values()
        ):
            for site, sink in self._sinks:
                with reaching(site.name, trace.unreached):
                    self._from_sink(site, sink)
        with reaching("kafka", trace.unreached):
            self._from_topics()
            self._members = {sink.group: members_of(self._cluster, sink.group) for _, sink in self._sinks}
        trace.events = sorted(self._journeys.values(), key=Journey.place)[-self._limit :]
        if len(self._journeys) > self._limit:
            trace.notes.append(f"Only the newest {self._limit} events are shown. --limit shows more.")
        for site, sink in self._sinks:
            with reaching(site.name, trace.unreached):
                self._at_sink(site, sink)
        for journey in trace.events:
            self._check_publication(journey)
        return trace

    def _from_outbox(self, site: Site, outbox: Store) -> None:
        if convert := key_converter(site.settings.outbox, outbox.mapping.columns):
            self._key_converters.append(convert)
        history = History(outbox)

        def rows(how: Search) -> list[TracedRow]:
            with site.bounded(self._seconds):
                return history.search(how, self._term, self._limit + 1)

        try:
            found = rows("by_id") or rows("by_aggregate")
        except psycopg.errors.QueryCanceled:
            self._trace.notes.append(
                f"Only the unpublished rows of {outbox.name} were searched. Raise --timeout."
            )
            found = rows("pending")
        for order, id, kind, aggregate, topic, created_at, state, published_at, hold in found:
            stay = Stay(site.name, f"outbox {outbox.name}", state, published_at)
            journey = Journey(id or "", kind, aggregate, topic, order, created_at, stay)
            self._journeys[id or f"\0{order}"], self._sources[id or ""] = journey, site
            if hold:
                _hold_in_outbox(site, journey, stay, *hold)
            elif state == "pending":
                why = "it is not published yet, and nothing holds it. Does a publisher run?"
                journey.blockers.append(Blocker(stay.where, why, site.command("publish")))
        with site.bounded(self._seconds):
            discarded = history.discarded(self._term, self._limit + 1)
        for id, kind, aggregate, topic, at, reason in discarded:
            stay = Stay(site.name, f"outbox {outbox.name}", "discarded", at, reason)
            self._journeys.setdefault(id, Journey(id, kind, aggregate, topic, outbox=stay))

    def _keys_of(self, aggregate: str) -> set[bytes]:
        """Under each outbox's `key_format`."""
        plain = aggregate.encode()
        return {plain, *filter(None, (convert(plain) for convert in self._key_converters))}

    def _from_sink(self, site: Site, sink: KnownSink) -> None:
        """For events that no outbox has any more."""
        taken = taken_by(site, sink.name, [self._term])
        if not taken and self._term not in self._journeys:
            try:
                # A sink stores the key as it is, unless its format is "connect".
                keys = [key.decode() for key in self._keys_of(self._term)]
                ids = ids_of_aggregate(site, sink.name, keys, self._limit + 1, self._seconds)
                taken = taken_by(site, sink.name, ids)
            except psycopg.errors.QueryCanceled:
                self._trace.notes.append(f"Sink {sink.name} was not searched by aggregate. Raise --timeout.")
        for id, row in taken.items():
            if not sink.settings.event_id:
                aggregate = row.aggregate_id if id == self._term else self._term
                self._journeys.setdefault(id, Journey(id, row.event_type, aggregate, row.topic))

    def _from_topics(self) -> None:
        journeys = list(self._journeys.values())
        named = {journey.topic for journey in journeys if journey.topic}
        by_id = self._term in self._journeys
        others = (
            set() if by_id else {*self._pins, *(topic for _, sink in self._sinks for topic in sink.topics)}
        )
        published = [j for j in journeys if j.outbox and j.outbox.state == "published"]
        topics = self._cluster.describe(named if published else named | others)
        partitions = partitions_of(topics)
        ends = self._cluster.end_offsets(partitions)
        times = [journey.created_at for journey in journeys if journey.created_at]
        # The outbox has all the events, unless it deletes them.
        complete = (published or by_id) and times and len(times) == len(journeys)
        since = self._since or (min(times) - CLOCK_SLACK if complete else None)
        starts = offsets_at(self._cluster, ends, since) if since else self._cluster.start_offsets(partitions)

        aggregates = {j.aggregate_id for j in journeys if j.aggregate_id} or {self._term}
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
            sent = [j for j in self._journeys.values() if not j.outbox or j.outbox.state == "published"]
            if self._journeys and all(journey.records for journey in sent):
                break
        self._searched_whole = self._since is None

    def _search(self, stretches: dict[Partition, range], deadline: float) -> bool:
        total, term = sum(map(len, stretches.values())), self._term
        with closing(scan_events(self._kafka, stretches)) as records:
            for count, record in enumerate(records):
                aggregate = term if record.aggregate_id == term else unwrapped_key(record)
                if record.id in self._journeys or term in (record.id, aggregate):
                    self._note_record(record, aggregate)
                if count % 1000 == 0:
                    self._report(count, total)
                    if time.monotonic() > deadline:
                        return False
        return True

    def _note_record(self, record: Received, aggregate: str | None) -> None:
        new = Journey(record.id, record.type, aggregate, record.topic)
        journey = self._journeys.setdefault(record.id, new)
        if journey.sequence is None:
            journey.sequence, journey.created_at = record.sequence, record.occurred_at
        if len(journey.records) < _MOST_POSITIONS:
            at = datetime.fromtimestamp(min(max(record.timestamp / 1000, 0), 2**35), UTC)
            journey.records.append(Position(record.topic, record.partition, record.offset, at))
        for _, sink in self._sinks:
            if sink.settings.event_id:
                self._aliases.setdefault((sink.name, record.id), as_read_by(sink.settings, record).id)
        if len(self._journeys) > 4 * self._limit + 1000:
            newest = sorted(self._journeys.items(), key=lambda item: item[1].place())[-self._limit - 1 :]
            self._journeys = dict(newest)
            self._aliases = {key: alias for key, alias in self._aliases.items() if key[1] in self._journeys}

    def _at_sink(self, site: Site, sink: KnownSink) -> None:
        journeys = {self._aliases.get((sink.name, j.event_id), j.event_id): j for j in self._trace.events}
        taken = taken_by(site, sink.name, list(journeys))
        held = [id for id, row in taken.items() if row.state == "held"]
        entries = Parked(site.conn, site.settings).find(held, sink=sink.name) if held else []
        aside = {entry.event_id: entry for entry in entries}
        for id, journey in journeys.items():
            if id not in taken and journey.topic not in sink.topics:
                continue
            stay = Stay(site.name, f"sink {sink.name}", "not yet")
            journey.sinks.append(stay)
            if id in taken:
                stay.state, stay.at = taken[id][:2]
            elif not sink.wants(journey.event_type):
                stay.state = "filtered"
            elif journey.records:
                self._why_not_taken(site, sink, journey, stay)
            elif not (
                journey.outbox and journey.outbox.state in ("pending", "parked", "held", "waiting", "locked")
            ):
                stay.state = "absent"
            if entry := aside.get(id):
                stay.state, stay.detail = entry.state, entry.error
                if entry.fix:
                    why = f"{entry.blocked_by or id} is parked: {entry.error}"
                    journey.blockers.append(Blocker(stay.where, why, site.adopt_command(entry.fix)))

    def _why_not_taken(self, site: Site, sink: KnownSink, journey: Journey, stay: Stay) -> None:
        record = journey.records[0]
        stored = sink.offsets.get((record.topic, record.partition))
        if stored and record.offset < stored.offset:
            if record.offset < site.sinks()[sink.name].offsets[record.topic, record.partition].pruned_below:
                stay.state = "pruned"
                return
            stay.state = "missing"
            why = "the sink is past this record and does not have it: it began later, or its offsets were moved on"
            source = self._sources.get(journey.event_id)
            fix = (
                source.command("replay", journey.event_id)
                if source
                else site.command("offsets", "show", sink.name)
            )
        elif stored and stored.gap:
            why, fix = (
                f"partition {record.partition} is stopped: {stored.gap}",
                gap_command(site, sink.name, record.topic, record.partition),
            )
        elif self._members.get(sink.group) == 0:
            why, fix = f"group {sink.group} has no member", start_command(site, sink.name)
        else:
            why, fix = f"the sink is behind in partition {record.partition}", site.command("status")
        journey.blockers.append(Blocker(stay.where, why, fix))

    def _check_publication(self, journey: Journey) -> None:
        stay = journey.outbox
        if stay and stay.state == "published" and self._searched_whole and not journey.records:
            if journey.sinks and all(sink.state != "absent" for sink in journey.sinks):
                return
            why = "it is marked published, and Kafka does not have it: it has expired, or was lost or never sent"
            fix = self._sources[journey.event_id].command("replay", journey.event_id)
            journey.blockers.append(Blocker(f"topic {journey.topic}", why, fix))


def _hold_in_outbox(
    site: Site, journey: Journey, stay: Stay, state: str, error: str, head: str | None, is_head: str
) -> None:
    stay.state, stay.detail = "held" if state == "parked" and is_head != "true" else state, error
    if state == "parked":
        which = (
            ["--", head] if head and head.startswith("-") else [head or f"--aggregate={journey.aggregate_id}"]
        )
        why = f"{head or 'an event without an id'} is parked: {error}"
        fix = site.command("parked", "retry", "--outbox", *which)
    else:
        why, fix = error, LOCKED_FIX if state == "locked" else waiting_fix(site, journey.topic or "", error)
    journey.blockers.append(Blocker(stay.where, why, fix))
