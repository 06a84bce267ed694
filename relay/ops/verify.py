"""Reconciles outboxes, topics and sinks in a temporary SQLite file, so that memory stays bounded.

The order of the reads keeps events in flight from looking lost. A row that is marked published was in Kafka
before the topics' stable ends are read, and a record below a sink's stored offset was applied before it is looked up.
"""

import sqlite3
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from math import inf

from relay.config import Settings
from relay.config.patterns import patterns_in
from relay.config.values import is_legal_topic
from relay.errors import RelayError
from relay.formats import load_format
from relay.kafka.cluster import Cluster, TopicInfo, compacted, offsets_at, partitions_of, stable_ends
from relay.kafka.scanner import Stretches, scan
from relay.kafka.subscriptions import expand
from relay.maintenance.database import KnownSink
from relay.ops.database import RelayDatabase
from relay.ops.records import CLOCK_SLACK, as_read_by, is_of_another_outbox, scan_events, unwrapped_key
from relay.ops.sink_lookup import find_in_sink
from relay.ops.unreachable import Unreachable, noting_unreachable, read_each_outbox
from relay.outbox.store import Store
from relay.outbox.store.history import History, Selection
from relay.postgres.queries import Queries, fragment

_BATCH = 2000
_LEDGER = Queries(
    "ops/verify_ledger",
    **{name: fragment("ops/verify_ledger", name) for name in ("unfound", "excused", "judged")},
)
_FAULTS = {
    "missing_in_topic": ("missing", "sequence {} is marked published, and no record has its id"),
    "repeated_in_topic": ("repeated", "{} records have its id, the first at {}@{}"),
    "disorder_in_topic": ("out_of_order", "sequence {} first appears at {}@{}, after sequence {}"),
    "missing_in_sink": ("missing", "the sink is past {}@{}, and has no record of it"),
    "repeated_in_sink": ("repeated", "applied again at {}@{}, after its id from offset {} was pruned"),
    "disorder_in_sink": ("out_of_order", "{}@{} was applied after offset {} of the same aggregate"),
    "shared_in_sink": ("shared_id", "{} outboxes have this id, such as {} and {}. The sink applies only one"),
}


@dataclass(frozen=True)
class Scope:
    """The time range and topics to verify."""

    since: datetime | None = None
    until: datetime | None = None
    topics: Sequence[str] = ()


@dataclass(frozen=True)
class Fault:
    """One event that is missing, repeated or out of order."""

    topic: str
    event_id: str
    aggregate_id: str | None
    detail: str


@dataclass
class Faults:
    """The faults of one kind in the topics or in one sink. `listed` stops at the limit, and `count` does not."""

    kind: str
    where: str
    allowed: bool  # a topic may repeat an event
    count: int = 0
    listed: list[Fault] = field(default_factory=list)


@dataclass
class SinkCounts:
    """A sink's events, counted by what became of them."""

    database: str
    name: str
    events: dict[str, int]


@dataclass
class Reconciliation:
    """The result of a verification. Its fields are keys of `relay verify --json`."""

    published: int = 0
    pending: int = 0
    in_topics: int = 0
    not_in_outbox: int = 0
    unverifiable: int = 0
    sinks: list[SinkCounts] = field(default_factory=list)
    faults: list[Faults] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    unreached: list[Unreachable] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.unreached and all(faults.allowed for faults in self.faults)


class Verifier:
    """Copies event ids from outboxes, topics and sinks into SQLite, and compares them there."""

    def __init__(
        self,
        databases: Sequence[RelayDatabase],
        kafka: Settings,
        scope: Scope,
        *,
        limit: int = 20,
        report: Callable[[str, int, int | None], None] = lambda _stage, _done, _total: None,
    ) -> None:
        self._databases, self._kafka, self._cluster = databases, kafka, Cluster(kafka)
        self._scope, self._limit, self._progress = scope, limit, report
        self._report = Reconciliation()
        self._has_outbox = False
        self._chosen: str | None = None  # by --outbox
        self._sinks: list[tuple[RelayDatabase, KnownSink]] = []

    def run(self) -> Reconciliation:
        try:
            with closing(sqlite3.connect("")) as self._ledger:
                self._ledger.executescript(_LEDGER["create"].decode())
                self._run()
        except sqlite3.OperationalError as error:
            raise RelayError(
                f"The temporary file failed: {error}.",
                fix="Narrow the range, or set TMPDIR to a folder with room.",
            ) from None
        return self._report

    def _run(self) -> None:
        if patterns_in(self._scope.topics):
            self._scope = replace(self._scope, topics=self._matching(self._scope.topics))
        report, scope, topics = self._report, self._scope, set()
        for db in self._databases:
            with noting_unreachable(db.name, report.unreached):
                self._sinks += [(db, sink) for sink in db.sinks().values()]
                topics |= {topic for topic, *_ in db.pins()}
                self._chosen = self._chosen or db.chosen_tenant()
                read_each_outbox(db, report.unreached, partial(self._read_outbox, db), self._chosen)
        topics |= {topic for (topic,) in self._ask("written_topics")}
        infos = None
        with noting_unreachable("kafka", report.unreached):
            if not scope.topics:
                topics |= {topic for _, sink in self._sinks for topic in sink.describe_topics(self._cluster)}
            infos = self._read_topics(scope.topics or topics)
        since, until = (scope.since and scope.since.timestamp(), scope.until and scope.until.timestamp())
        self._progress("Comparing", 0, None)
        self._ledger.executescript(_LEDGER["index"].decode())
        self._ask("firsts", {"since": since or -inf, "until": until or inf})
        [(report.published, report.pending, report.in_topics, report.not_in_outbox)] = self._ask("totals")
        if infos is None:
            return
        [(report.unverifiable,)] = self._ask("unverifiable")
        self._collect("topic", "missing_in_topic", "repeated_in_topic", "disorder_in_topic")
        for number, (db, sink) in enumerate(self._sinks):
            with noting_unreachable(db.name, report.unreached):
                self._check_sink(number, db, sink, infos)
        if not self._has_outbox:
            report.notes.append("No outbox was checked. Name its publisher's settings with --with.")
        if not self._sinks:
            report.notes.append("No sink was checked. Name each sink's database with --with.")

    def _matching(self, entries: Sequence[str]) -> list[str]:
        if not (topics := expand(self._cluster, entries)):
            raise RelayError(f"No topic matches {', '.join(entries)}.")
        return topics

    def _read_outbox(self, db: RelayDatabase, outbox: Store) -> None:
        source = f"{db.name} {outbox.name}"
        tenant = outbox.name if db.settings.outbox.tables else None
        scope, self._has_outbox = self._scope, True
        if (scope.since or scope.until) and "created_at" not in outbox.mapping.columns:
            raise RelayError(
                f"{outbox.name} has no time to choose by.",
                fix="Set outbox.columns.created_at, or verify all of it.",
            )
        name = self._chosen or db.settings.outbox.label if tenant else outbox.name
        note = f"{name} deletes published rows, so an event that Kafka has lost cannot be noticed."
        if not (outbox.keeps_published_rows or (tenant and note in self._report.notes)):
            self._report.notes.append(note)
        done = 0
        for rows in History(outbox).written(
            Selection(topics=scope.topics, since=scope.since, until=scope.until)
        ):
            self._add("written", ((source, tenant, *row) for row in rows))
            done += len(rows)
            self._progress(f"Reading {outbox.name}: {done:,} rows", 0, None)

    def _read_topics(self, names: Iterable[str]) -> dict[str, TopicInfo]:
        cluster, scope, names = self._cluster, self._scope, set(names)
        cluster.ping()
        infos = cluster.describe(filter(is_legal_topic, names))
        partitions = partitions_of(infos)
        ends, hidden = stable_ends(cluster, partitions)
        lows = cluster.start_offsets(partitions)
        starts = offsets_at(cluster, ends, scope.since - CLOCK_SLACK) if scope.since else lows
        stops = offsets_at(cluster, ends, scope.until + CLOCK_SLACK) if scope.until else ends
        self._read_records({p: range(starts[p], stops[p]) for p in partitions})
        # A row of the range may have been published long after it.
        late = {topic for (topic,) in self._ask("unfound_topics")}
        self._read_records({p: range(stops[p], ends[p]) for p in partitions if p[0] in late})

        horizons = self._horizons(
            {p: range(low, ends[p]) for p, low in cluster.start_offsets(partitions).items()}
        )
        compacted_topics = compacted(cluster, [name for name, info in infos.items() if not info.error])
        for name, info in infos.items():
            if info.error and not info.missing:
                self._report.unreached.append(Unreachable(f"topic {name}", info.error))
            whole = name not in hidden and (info.missing or not info.error)
            self._add("topic", [(name, horizons.get(name), name in compacted_topics, whole)])
        self._add("topic", [(name, None, False, True) for name in names - infos.keys()])
        self._report.notes += [
            f"{name} is compacted, so its losses and order cannot be judged." for name in compacted_topics
        ]
        self._report.notes += [
            f"A transaction stays open in {name} and hides later records, so its losses cannot be judged."
            for name in sorted(hidden)
        ]
        return infos

    def _horizons(self, retained: Stretches) -> dict[str, float]:
        """For each topic that has lost records to retention, a time after which no event can have expired."""
        cut = {partition: stretch for partition, stretch in retained.items() if stretch.start}
        times = dict.fromkeys(cut, time.time())
        times |= {(r.topic, r.partition): r.timestamp / 1000 for r in scan(self._kafka, cut, firsts=True)}
        oldest_first = sorted(times.items(), key=lambda item: item[1])
        return {topic: at + CLOCK_SLACK.total_seconds() for (topic, _), at in oldest_first}

    def _read_records(self, stretches: Stretches) -> None:
        total = sum(map(len, stretches.values()))
        custom_sinks = [
            (n, db, s)
            for n, (db, s) in enumerate(self._sinks)
            if s.settings.event_id or s.settings.event_types
        ]
        wrapped = any(not load_format(db.settings.outbox.key_format).is_plain for db in self._databases)

        def rows() -> Iterable[tuple[object, ...]]:
            for done, r in enumerate(scan_events(self._kafka, stretches)):
                if done % _BATCH == 0:
                    self._progress("Reading Kafka", done, total)
                if is_of_another_outbox(r, self._chosen):
                    continue
                for number, db, sink in custom_sinks:
                    read = as_read_by(sink.settings, db.settings.registry, r)
                    self._add(
                        "reading", [(number, r.topic, r.partition, r.offset, read.id, sink.wants(read.type))]
                    )
                created = r.occurred_at and r.occurred_at.timestamp()
                key = unwrapped_key(r, self._kafka.registry) if wrapped else r.aggregate_id
                key = key and key[:1024]
                times = created, r.timestamp / 1000
                yield r.topic, r.id, r.partition, r.offset, key, r.sequence, *times, r.headers.get("outbox")

        self._add("record", rows())
        self._ledger.executescript(_LEDGER["index"].decode())

    def _check_sink(
        self, number: int, db: RelayDatabase, sink: KnownSink, infos: dict[str, TopicInfo]
    ) -> None:
        self._ledger.executescript(_LEDGER["begin_sink"].decode())
        before, done = db.sinks().get(sink.name, sink).offsets, 0
        for topic in filter(sink.reads, infos):
            expected = self._ask("expected", {"sink": number, "topic": topic})
            while rows := expected.fetchmany(_BATCH):
                entries = find_in_sink(db, sink.name, [row[3] for row in rows])
                found = {
                    id: (t.state, t.aggregate_id, t.topic, t.partition, t.offset, t.arrival)
                    for id, t in entries.items()
                }
                self._add("sink_entry", ((*row, *found.get(row[3], (None,) * 6)) for row in rows))
                done += len(rows)
                self._progress(f"Checking sink {sink.name}", done, self._report.in_topics)
        # Offsets as they were before the look-ups, and what was pruned as it is after them.
        self._add(
            "offset",
            (
                (
                    sink.start_in(p[0], now.topic_id) == "earliest",
                    *p,
                    min(before[p].offset, now.offset),
                    now.pruned_below,
                )
                for p, now in db.sinks().get(sink.name, sink).offsets.items()
                if p in before and p[0] in infos and before[p].topic_id == infos[p[0]].id
            ),
        )
        verdicts = dict(self._ask("verdicts").fetchall())
        self._report.sinks.append(SinkCounts(db.name, sink.name, verdicts))
        if "missing" in verdicts and sink.name not in db.settings.sinks:
            self._report.notes.append(
                f"Sink {sink.name} is not in these settings. If it sets event_types, event_id or start, "
                "its events may only look missing: verify again with its settings file."
            )
        checks = ["disorder_in_sink"] if sink.settings.hold else []
        checks += [] if sink.settings.event_id else ["shared_in_sink"]
        self._collect(f"sink {sink.name} in {db.name}", "missing_in_sink", "repeated_in_sink", *checks)

    def _collect(self, where: str, *queries: str) -> None:
        for query in queries:
            kind, wording = _FAULTS[query]
            faults = Faults(kind, where, allowed=query == "repeated_in_topic")
            for topic, event_id, aggregate, *figures in self._ask(query):
                faults.count += 1
                if len(faults.listed) < self._limit:
                    faults.listed.append(Fault(topic, event_id, aggregate, wording.format(*figures)))
            if faults.count:
                self._report.faults.append(faults)

    def _ask(self, query: str, values: dict[str, object] | None = None) -> sqlite3.Cursor:
        return self._ledger.execute(_LEDGER[query].decode(), values or {})

    def _add(self, table: str, rows: Iterable[Sequence[object]]) -> None:
        self._ledger.executemany(_LEDGER[f"add_{table}"].decode(), rows)
