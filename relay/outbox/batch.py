"""What passes between the store and the delivery: a batch of rows, and what became of each."""

from dataclasses import dataclass, field
from functools import cached_property, partial
from operator import attrgetter
from typing import Any, Literal, NamedTuple

from relay.kafka.cluster import Partition

# The order value of a row that has none.
NO_ORDER = 2**63 - 1
# In place of a partition's number, where a whole topic is unavailable.
WHOLE_TOPIC = -1


class Address(NamedTuple):
    """Identifies one version of an outbox row."""

    order: int
    ctid: bytes  # with its partition's oid, if the table has partitions; empty behind a cursor


class Row(NamedTuple):
    """An outbox row as the publisher reads it. Text stays the bytes that the server sent."""

    order: int
    ctid: bytes
    may_be_blocked: bool = False  # by another transaction's lock or, behind a cursor, by a hold
    topic: bytes = b""
    key: bytes | None = None
    event_id: bytes | None = None
    event_type: bytes | None = None
    aggregate_type: bytes | None = None
    occurred_at: bytes | None = None  # RFC 3339
    created: float | None = None  # the same time, in epoch seconds
    payload: bytes | None = None
    headers: bytes | None = None  # a JSON object
    header_values: list[bytes | None] | None = None  # of outbox.header_columns
    lane: int | None = None  # set if a claim read the row

    @property
    def address(self) -> Address:
        return Address(self.order, self.ctid)

    @property
    def aggregate(self) -> tuple[bytes, bytes | int]:
        """Equal for rows that must stay in order. As in the `hold` expression, a row without a key stands alone."""
        return self.topic, self.order if self.key is None else self.key


# Makes a Row of a query's values without a Python call, which a backlog would make for every event.
make_row = partial(tuple.__new__, Row)


class Stop(NamedTuple):
    """Why a row stays in the outbox and holds back its aggregate's later rows."""

    state: Literal["parked", "locked", "waiting"]
    error: str
    partition: int = WHOLE_TOPIC


@dataclass
class Batch:
    """The rows of one transaction, in outbox order. One that ends up neither acknowledged nor stopped is read again."""

    # From the store's claim.
    rows: list[Row]
    is_full: bool = False  # more rows are waiting
    pins: list[Any] = field(default_factory=list)  # the answer to `Delivery.pins_query`
    unreadable: list[tuple[Row, Stop]] = field(default_factory=list)  # these are not among `rows`
    # For a retry: the failures so far of each hold's oldest row, by order value; and each such row's hold.
    attempts: dict[int, int] = field(default_factory=dict)
    holds: dict[Address, bytes] = field(default_factory=dict)
    empty_holds: list[bytes] = field(default_factory=list)  # their rows were changed or deleted by hand

    # From routing and screening.
    sendable: list[Row] = field(init=False)
    partition_counts: dict[bytes, int] = field(default_factory=dict)
    stops: list[tuple[Row, Stop]] = field(default_factory=list)

    # From sending.
    encoded_ahead: Any = None  # whatever `Delivery.encode_ahead` made of the rows
    acknowledged: list[Row] = field(default_factory=list)
    acknowledged_at: float = 0.0
    unavailable: dict[Partition, str] = field(default_factory=dict)
    producer_fault: str | None = None  # the producer failed, through no fault of a topic or a row
    out_of_time: bool = False

    # From settling. False if an acknowledged row has changed since it was read, and so is still unpublished.
    all_settled: bool = True

    def __post_init__(self) -> None:
        self.sendable = self.rows

    @cached_property
    def topics(self) -> set[bytes]:
        return set(map(attrgetter("topic"), self.rows))

    @property
    def all_acknowledged(self) -> bool:
        return len(self.acknowledged) == len(self.rows)

    def stop(self, stops: list[tuple[Row, Stop]]) -> None:
        """Keeps these rows from being sent, and the later rows of their aggregates too."""
        if not stops:
            return
        self.stops += stops
        stopped, blocked, sendable = {id(row) for row, _ in stops}, set(), []
        for row in self.sendable:
            if id(row) in stopped:
                blocked.add(row.aggregate)
            elif row.aggregate not in blocked:
                sendable.append(row)
        self.sendable = sendable

    def new_holds(self) -> list[tuple[Row, Stop]]:
        """The stops that become holds: those of rows whose aggregate has no earlier row left unacknowledged."""
        if not self.stops:
            return self.unreadable
        acknowledged = set(map(id, self.acknowledged))
        reasons = {id(row): stop for row, stop in self.stops}
        oldest: dict[object, Row] = {}
        for row in self.rows:
            if id(row) not in acknowledged:
                oldest.setdefault(row.aggregate, row)
        return [(row, reasons[id(row)]) for row in oldest.values() if id(row) in reasons] + self.unreadable
