"""Measures one database and its topics. `findings` says what the figures mean."""

import time
from dataclasses import dataclass, field

from relay.errors import ConfigError
from relay.inbox.apply.holds import count_holds
from relay.inbox.apply.table import sink_queries
from relay.inbox.consumer.offsets import find_gap
from relay.kafka.cluster import Cluster, TopicInfo, partitions_of
from relay.kafka.groups import members_of
from relay.kafka.scanner import scan
from relay.maintenance.database import KnownSink, configured_sinks
from relay.ops.causes import Cause, Failure, count_causes, read_failures
from relay.ops.database import RelayDatabase
from relay.ops.scheduled import ScheduleStatus, read_schedules
from relay.ops.skipped import Skipped, read_skipped
from relay.ops.transactions import OwnerStatus, owner_status
from relay.ops.unreachable import Unreachable, noting_unreachable, read_each_outbox
from relay.outbox.store import Store
from relay.outbox.store.deletes import Deletes
from relay.outbox.store.row_security import Restriction, find_restriction
from relay.outbox.store.tables import outbox_filter
from relay.postgres.connection import opening
from relay.postgres.queries import Queries


@dataclass
class OutboxStatus:
    """An outbox's backlog and holds."""

    name: str
    backlog: int
    oldest_age: float | None  # None if the table has no creation time
    oldest_ready_age: float | None
    parked: int
    held: int
    foreign_deletes: int
    row_security: Restriction | None
    sequence_went_back: bool
    owner: OwnerStatus | None  # None unless it is transactional


@dataclass
class StoppedAggregates:
    """The aggregates whose events stay in an outbox for the same reason: parked, locked, or waiting for a topic."""

    outbox: str
    state: str
    topic: str | None
    partition: int | None
    aggregates: int
    age: float
    error: str


@dataclass
class PinStatus:
    """A topic's pinned partition count, beside its real one."""

    topic: str
    pinned: int
    paused: bool
    partitions: int | None = None
    mismatch: bool = False


@dataclass
class PartitionStatus:
    """A sink's offset and lag in one partition."""

    topic: str
    partition: int
    offset: int | None
    gap: str | None = None
    end: int | None = None
    lag: int | None = None


@dataclass
class SinkStatus:
    """A sink's members, lag and holds."""

    name: str
    group: str
    topics: list[str]
    configured: bool
    members: int | None = None
    lag: int | None = None
    oldest_age: float | None = None
    parked: int | None = None
    held: int | None = None
    error: str | None = None  # of the oldest parked event
    waiting: int | None = None  # aggregates
    waiting_error: str | None = None  # of the one that has waited longest
    queued: int | None = None  # events that only wait for their call
    queued_age: float | None = None
    skipped: list[Skipped] = field(default_factory=list)
    topic_errors: list[str] = field(default_factory=list)
    partitions: list[PartitionStatus] = field(default_factory=list)


@dataclass
class SagaStatus:
    """The unfinished sagas of one definition, counted by state."""

    name: str
    running: int
    compensating: int
    stuck: int
    overdue: int
    postponed: int
    timer_error: str | None  # of one that is postponed


@dataclass
class Status:
    """Everything that `relay status` measures.

    Its fields, and those of its parts, are keys of the JSON output. A figure that could not be measured is None,
    and `unreached` says why.
    """

    database: str
    causes: list[Cause] = field(default_factory=list)
    outbox: OutboxStatus | None = None  # unless the settings describe many
    outboxes: list[OutboxStatus] = field(default_factory=list)
    other_outboxes: list[str] = field(default_factory=list)  # which these settings do not describe
    stops: list[StoppedAggregates] = field(default_factory=list)
    scheduled: list[ScheduleStatus] = field(default_factory=list)
    pins: list[PinStatus] = field(default_factory=list)
    sinks: list[SinkStatus] = field(default_factory=list)
    sagas: list[SagaStatus] = field(default_factory=list)
    unreached: list[Unreachable] = field(default_factory=list)


def read_status(db: RelayDatabase, cluster: Cluster, max_age: float) -> Status:
    status, sinks, pins = Status(db.name), configured_sinks(db.settings), []
    with noting_unreachable("database", status.unreached), db.bounded():
        sinks = {} if db.settings.chosen_outbox else db.sinks()
        pins = db.pins() if db.settings.outbox.partitions == "pinned" else []
    has_offsets = not status.unreached
    status.pins = [PinStatus(topic, count, paused) for topic, _, count, paused in pins]
    status.sinks = [_as_stored(db, sink) for sink in sinks.values()]
    if has_offsets:
        with noting_unreachable("database", status.unreached):
            _read_holds(db, status, max_age)
            status.other_outboxes = db.outbox_names()
            status.scheduled = read_schedules(db.unchosen())
            _leave_out_others(db, status)
    if not status.unreached:
        with noting_unreachable("outbox", status.unreached):
            read_each_outbox(db, status.unreached, lambda store: status.outboxes.append(_read_outbox(store)))
            described = {*(outbox.name for outbox in status.outboxes), *(t.table.name for t in db.tenants)}
            status.other_outboxes = [name for name in status.other_outboxes if name not in described]
            if db.settings.chosen_outbox or not db.settings.outbox.is_many:
                status.outbox = next(iter(status.outboxes), None)
    if not any(missed.server == "database" for missed in status.unreached):
        # Last of the database's figures: it alone has no bound, and a timeout must not cost the others.
        with noting_unreachable("database", status.unreached):
            status.causes = _read_causes(db)
    try:
        with noting_unreachable("kafka", status.unreached):
            cluster.ping()
            topics = cluster.describe(pin[0] for pin in pins)
            for pin, (topic, topic_id, count, _) in zip(status.pins, pins, strict=True):
                pin.partitions = topics[topic].partitions or None
                pin.mismatch = topics[topic].id == topic_id and topics[topic].partitions > count
            for shown in status.sinks:
                own = sinks[shown.name].describe_topics(cluster)
                with noting_unreachable("kafka", status.unreached):
                    _read_lag(db, cluster, sinks[shown.name], own, shown, has_offsets=has_offsets)
    except ConfigError as error:
        if db.settings.kafka.brokers:
            raise
        status.unreached.append(Unreachable("kafka", str(error)))
    return status


def _as_stored(db: RelayDatabase, sink: KnownSink) -> SinkStatus:
    partitions = [
        PartitionStatus(*p, at.offset, at.gap) for p, at in sink.offsets.items() if sink.reads(p[0])
    ]
    return SinkStatus(
        sink.name, sink.group, sink.topics, sink.name in db.settings.sinks, partitions=partitions
    )


def _read_holds(db: RelayDatabase, status: Status, max_age: float) -> None:
    queries = Queries("ops/status", schema=db.schema)
    with db.conn.atomic(opening(db.settings.database.timeout, index_plans=True)):
        conn = db.conn
        status.stops = [StoppedAggregates(*row) for row in conn.run(queries["stops"])]
        status.sagas = [SagaStatus(*row) for row in conn.run(queries["sagas"], late=max_age)]
        for sink in status.sinks:
            holds = count_holds(conn, sink_queries(db.settings, sink.name))
            sink.parked, sink.held, sink.waiting = holds.parked, holds.held, holds.waiting
            sink.queued, sink.queued_age = holds.queued, holds.queued_age
            if holds.parked:
                sink.error = conn.value(queries["oldest_error"], sink=sink.name, parked=True)
            if holds.waiting:
                sink.waiting_error = conn.value(queries["oldest_error"], sink=sink.name, parked=False)
            sink.skipped = read_skipped(db, sink.name, sink.topics)


def _leave_out_others(db: RelayDatabase, status: Status) -> None:
    is_shown = outbox_filter(db.conn, db.settings)
    status.other_outboxes = list(filter(is_shown, status.other_outboxes))
    status.stops = [stop for stop in status.stops if is_shown(stop.outbox)]
    status.scheduled = [schedule for schedule in status.scheduled if is_shown(schedule.outbox)]
    if db.settings.chosen_outbox:
        status.sagas = []


def _read_causes(db: RelayDatabase) -> list[Cause]:
    is_shown = outbox_filter(db.conn, db.settings)

    def is_counted(failure: Failure) -> bool:
        side, _, name = failure.source.partition(" ")
        return is_shown(name) if side == "outbox" else not db.settings.chosen_outbox

    with db.conn.atomic(opening(db.settings.database.timeout, index_plans=True)):
        failures = read_failures(db.conn, db.schema)
    return count_causes(filter(is_counted, failures))


def _read_outbox(outbox: Store) -> OutboxStatus:
    lost = Deletes(outbox).count()
    restriction = find_restriction(outbox.conn, outbox.settings, outbox.mapping.table)
    backlog, ready_age = outbox.backlog(), outbox.oldest_ready_age()
    timed = "created_at" in outbox.mapping.columns
    ages: tuple[float | None, float | None] = (backlog.oldest_age, ready_age) if timed else (None, None)
    counts, went_back = (backlog.parked, backlog.held), outbox.sequence_went_back()
    return OutboxStatus(
        outbox.name, backlog.events, *ages, *counts, lost, restriction, went_back, owner_status(outbox)
    )


def _read_lag(
    db: RelayDatabase,
    cluster: Cluster,
    sink: KnownSink,
    topics: dict[str, TopicInfo],
    shown: SinkStatus,
    *,
    has_offsets: bool,
) -> None:
    """Fills in a sink's lag and gaps. If the database is down it uses the group's offsets, which trail a little."""
    shown.members = members_of(cluster, sink.group)
    shown.topic_errors = [info.error for info in topics.values() if info.error]
    shown.topic_errors += [
        f"partition {n} of {t} has no leader" for t, i in topics.items() for n in i.leaderless
    ]
    led = [(topic, n) for topic, n in partitions_of(topics) if n not in topics[topic].leaderless]
    if has_offsets:
        offsets = {
            p: at.offset for p, at in sink.offsets.items() if p in led and at.topic_id == topics[p[0]].id
        }
    else:
        offsets = {p: committed.offset for p, committed in cluster.group_offsets(sink.group, led).items()}
    starts, ends = cluster.start_offsets(led), cluster.end_offsets(led)
    high_watermarks = cluster.end_offsets(led, committed=False)
    shown.partitions, unread = [], {}
    for partition in led:
        offset, start, end = offsets.get(partition), starts[partition], ends[partition]
        gap = sink.offsets[partition].gap if has_offsets and offset is not None else None
        if offset is not None:
            gap = find_gap(offset, start, high_watermarks[partition]) or gap
        begins_at_end = not offsets and sink.start_in(partition[0], topics[partition[0]].id) == "latest"
        unread[partition] = range(end if begins_at_end else max(offset or 0, start), end)
        shown.partitions.append(PartitionStatus(*partition, offset, gap, end, len(unread[partition])))
    shown.lag = sum(map(len, unread.values()))
    times = {(r.topic, r.partition): r.timestamp / 1000 for r in scan(db.settings, unread, firsts=True)}
    shown.oldest_age = max([0, *(time.time() - at for at in times.values() if at > 0)])
    for part in shown.partitions:
        if (part.topic, part.partition) not in times:  # only transaction markers and aborted records are left
            part.lag = 0
    shown.lag = sum(len(unread[partition]) for partition in times)
