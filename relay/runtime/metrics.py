"""The catalogue of metrics. docs/metrics.md is checked against it.

Loops set these values as they go, so a scrape reads memory and never waits for a server. Labels hold
settings and small fixed sets only, never data.
"""

import threading
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from importlib.metadata import version

from prometheus_client import REGISTRY, Counter, Gauge, disable_created_metrics
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector

from relay.config import OutboxSettings

disable_created_metrics()  # type: ignore[no-untyped-call]

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)
_EVENTS = (1, 4, 16, 64, 256, 1024, 4096, 16384)


class Histogram(Collector):
    """A histogram that takes a whole batch of observations at once, which prometheus_client's own cannot."""

    def __init__(
        self, name: str, documentation: str, label: str, bounds: tuple[float, ...] = _SECONDS
    ) -> None:
        self._name, self._documentation, self._label, self._bounds = name, documentation, label, bounds
        self._lock = threading.Lock()
        self._series: dict[str, list[float]] = {}  # cumulative buckets, then the count, then the sum
        REGISTRY.register(self)

    def observe(self, label: str, values: list[float]) -> None:
        """Adds the values. An empty list only creates the series."""
        ordered = sorted(values)
        added = [*(bisect_right(ordered, bound) for bound in self._bounds), len(ordered), sum(ordered)]
        with self._lock:
            before = self._series.get(label) or [0] * len(added)
            self._series[label] = [old + new for old, new in zip(before, added, strict=True)]

    def collect(self) -> Iterator[HistogramMetricFamily]:
        family = HistogramMetricFamily(self._name, self._documentation, labels=[self._label])
        names = [*(str(float(bound)) for bound in self._bounds), "+Inf"]
        with self._lock:
            for label, (*buckets, total) in self._series.items():
                family.add_metric([label], list(zip(names, buckets, strict=True)), total)
        yield family


def _outbox_gauge(name: str, documentation: str) -> Gauge:
    return Gauge(f"relay_outbox_{name}", documentation, ["outbox"])


def _sink_counter(name: str, documentation: str) -> Counter:
    return Counter(f"relay_sink_{name}_total", documentation, ["sink"])


def _sink_gauge(name: str, documentation: str, *labels: str) -> Gauge:
    return Gauge(f"relay_sink_{name}", documentation, ["sink", *labels])


BUILD = Gauge("relay_build_info", "Always 1; the label holds the version.", ["version"])
STARTED = Gauge("relay_start_timestamp_seconds", "When the daemon started.")
DEPENDENCY_UP = Gauge("relay_dependency_up", "1 if the server answered its last probe.", ["dependency"])
LAST_CYCLE = Gauge("relay_last_cycle_timestamp_seconds", "When the loop last finished a step.", ["loop"])
OUTAGE = Gauge("relay_outage", "1 while the loop waits out an outage.", ["loop"])
ERRORS = Counter("relay_errors_total", "Failures, by kind.", ["kind"])
ERROR_KINDS = ("database", "kafka", "unavailable", "configuration", "topic", "bad_event", "internal")

PARKED = Gauge("relay_parked_events", "Parked events of an outbox or a sink.", ["side", "name"])
HELD = Gauge("relay_held_events", "Events that wait behind a parked one.", ["side", "name"])
PARKED_AGE = Gauge("relay_parked_oldest_age_seconds", "Age of the oldest hold.", ["side", "name"])

PUBLISHED = Counter("relay_outbox_published_total", "Events acknowledged by Kafka and settled.", ["outbox"])
BACKLOG = _outbox_gauge("backlog_events", "Unpublished events; an estimate when there are many.")
OLDEST_AGE = _outbox_gauge("oldest_age_seconds", "Age of the oldest unpublished event.")
WAITING = _outbox_gauge("waiting_destinations", "Topics and partitions whose events wait for Kafka.")
PIN_MISMATCH = _outbox_gauge("pin_mismatch_topics", "Topics with more partitions than their pin.")
FOREIGN_DELETES = _outbox_gauge("foreign_deletes", "Rows that others deleted, perhaps before they were sent.")
HIDDEN_ROWS = _outbox_gauge("hidden_rows", "Rows that row security hides from the relay; an estimate.")
SEQUENCE_WENT_BACK = _outbox_gauge(
    "sequence_went_back", "1 while a cursor is stopped because ids are used again."
)
OWNER = _outbox_gauge("owner", "1 in the transactional publisher that owns the outbox.")
TRANSACTIONS_STOPPED = _outbox_gauge(
    "transactions_stopped", "1 while transactional publishing waits for an operator."
)
TABLES = _outbox_gauge("tables", "Outboxes that outbox.tables matches.")
FAILING_TABLES = _outbox_gauge("failing_tables", "Those of them on which the relay's work keeps failing.")
ABORTS = Counter("relay_outbox_aborts_total", "Kafka transactions that were aborted.", ["outbox"])
FENCED = Counter("relay_outbox_fenced_total", "Times that this owner was fenced or replaced.", ["outbox"])
PUBLISH_TIME = Histogram("relay_outbox_latency_seconds", "From insert to acknowledgement.", "outbox")
PUBLISH_BATCH = Histogram("relay_outbox_batch_events", "Events in a published batch.", "outbox", _EVENTS)

SCHEDULED_OVERDUE = Gauge("relay_scheduled_overdue_events", "Scheduled events that are late.", ["outbox"])
SCHEDULED_AGE = Gauge("relay_scheduled_oldest_overdue_age_seconds", "How late the oldest is.", ["outbox"])
SCHEDULED_FAILED = Gauge("relay_scheduled_failed_events", "Those that the outbox did not take.", ["outbox"])
SCHEDULED_LATENESS = Histogram("relay_scheduled_lateness_seconds", "From due to the outbox.", "outbox")

APPLIED = _sink_counter("applied", "New events stored or handled.")
DUPLICATES = _sink_counter("duplicates", "Repeats dropped.")
FILTERED = _sink_counter("filtered", "Events passed over by the filter on event type.")
STALE = _sink_counter("stale_versions", "Events whose version was not newer than the row's.")
REGRESSIONS = _sink_counter("regressions", "Events with a sequence below one already applied.")
ID_COLLISIONS = _sink_counter("id_collisions", "Events with a known id and other content.")
FAILED_CALLS = _sink_counter("failed_calls", "Calls of a function or a webhook that did not succeed.")
REBALANCES = _sink_counter("rebalances", "Assignments received from the group.")
UNASSIGNED = _sink_counter("unassigned_seconds", "Time spent without any partition.")
LAG = _sink_gauge("lag_records", "Offsets between the stored one and the end.", "topic", "partition")
RECORD_AGE = _sink_gauge("oldest_record_age_seconds", "Age of the oldest record not yet applied.")
ASSIGNED = _sink_gauge("assigned_partitions", "Partitions that this process reads.")
GAPS = _sink_gauge("retention_gaps", "Partitions stopped because their next offset is gone.")
SKIPPED = _sink_gauge("skipped_records", "Records that a jump of the group's offsets passed over.")
SINK_WAITING = _sink_gauge("waiting_aggregates", "Aggregates whose handler keeps raising Unavailable.")
QUEUED_CALLS = _sink_gauge("queued_calls", "Stored events that only wait for their call.")
QUEUED_CALL_AGE = _sink_gauge("oldest_queued_call_age_seconds", "Age of the oldest of those.")
CALL_TIME = Histogram("relay_sink_call_seconds", "One call of a function or a webhook.", "sink")
END_TO_END = Histogram("relay_sink_end_to_end_seconds", "From occurredAt to the sink's commit.", "sink")
HANDLER_TIME = Histogram("relay_sink_handler_seconds", "A batch's dedup and handler.", "sink")
COMMIT_TIME = Histogram("relay_sink_commit_seconds", "A batch's offsets and commit.", "sink")
REBALANCE_TIME = Histogram("relay_sink_rebalance_seconds", "From joining or a revoke to assignment.", "sink")

SAGAS_FINISHED = Counter("relay_saga_finished_total", "Sagas that ended, by outcome.", ["saga", "outcome"])
SAGA_RETRIES = Counter("relay_saga_retries_total", "Commands and compensations sent again.", ["saga"])
SAGA_COMPENSATIONS = Counter("relay_saga_compensations_total", "Steps whose compensation began.", ["saga"])
SAGAS_RUNNING = Gauge("relay_saga_running", "Sagas that are going forward or compensating.", ["saga"])
SAGAS_STUCK = Gauge("relay_saga_stuck", "Sagas that wait for an operator.", ["saga"])
SAGA_STEP_TIME = Histogram("relay_saga_step_seconds", "From a step's first command to its outcome.", "saga")


_parts: dict[tuple[Gauge, str], dict[str, float]] = defaultdict(dict)
_parts_lock = threading.Lock()


def set_outbox(gauge: Gauge, outbox: OutboxSettings, value: float) -> None:
    """Sets one outbox's part of a gauge. The outboxes of `tables` share a series: their sum, or their greatest age."""
    with _parts_lock:
        _parts[gauge, outbox.label][outbox.table] = value
        _combine(gauge, outbox.label)


def forget_outbox(outbox: OutboxSettings) -> None:
    with _parts_lock:
        for (gauge, label), parts in _parts.items():
            if label == outbox.label and parts.pop(outbox.table, 0):
                _combine(gauge, label)


def _combine(gauge: Gauge, label: str) -> None:
    values = _parts[gauge, label].values()
    series = gauge.labels("outbox", label) if gauge in (PARKED, HELD, PARKED_AGE) else gauge.labels(label)
    series.set(max(values, default=0) if gauge in (OLDEST_AGE, PARKED_AGE) else sum(values))


def start_process() -> None:
    BUILD.labels(version("outbox-relay")).set(1)
    STARTED.set_to_current_time()
    for kind in ERROR_KINDS:
        ERRORS.labels(kind)


def start_outbox(outbox: str) -> None:
    for metric in (
        PUBLISHED,
        BACKLOG,
        OLDEST_AGE,
        WAITING,
        PIN_MISMATCH,
        FOREIGN_DELETES,
        HIDDEN_ROWS,
        SEQUENCE_WENT_BACK,
        OWNER,
        TRANSACTIONS_STOPPED,
        TABLES,
        FAILING_TABLES,
        ABORTS,
        FENCED,
    ):
        metric.labels(outbox)
    for histogram in (PUBLISH_TIME, PUBLISH_BATCH):
        histogram.observe(outbox, [])
    set_holds("outbox", outbox, 0, 0, 0)


def start_scheduled(outbox: str) -> None:
    for metric in (SCHEDULED_OVERDUE, SCHEDULED_AGE, SCHEDULED_FAILED):
        metric.labels(outbox)
    SCHEDULED_LATENESS.observe(outbox, [])


def start_sink(sink: str) -> None:
    counters = (APPLIED, DUPLICATES, FILTERED, STALE, REGRESSIONS, ID_COLLISIONS, REBALANCES, UNASSIGNED)
    calls = (FAILED_CALLS, QUEUED_CALLS, QUEUED_CALL_AGE)
    for metric in (*counters, *calls, RECORD_AGE, ASSIGNED, GAPS, SKIPPED, SINK_WAITING):
        metric.labels(sink)
    for histogram in (END_TO_END, HANDLER_TIME, COMMIT_TIME, REBALANCE_TIME, CALL_TIME):
        histogram.observe(sink, [])
    set_holds("sink", sink, 0, 0, 0)


def set_holds(side: str, name: str, parked: int, held: int, age: float) -> None:
    PARKED.labels(side, name).set(parked)
    HELD.labels(side, name).set(held)
    PARKED_AGE.labels(side, name).set(age)
