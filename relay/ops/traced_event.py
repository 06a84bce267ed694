"""What `relay trace` finds out about one event. The fields are keys of its JSON."""

from dataclasses import dataclass, field
from datetime import datetime


@dataclass
class EventStatus:
    """An event's state in one outbox or one sink."""

    database: str
    name: str
    state: str
    at: datetime | None = None
    detail: str | None = None

    @property
    def where(self) -> str:
        return f"{self.name} in {self.database}"


@dataclass(frozen=True)
class RecordPosition:
    """Where a record of the event is in Kafka, and its timestamp."""

    topic: str
    partition: int
    offset: int
    at: datetime


@dataclass(frozen=True)
class Blocker:
    """What keeps an event from going further, and the command that helps."""

    where: str
    why: str
    fix: str


@dataclass
class TracedEvent:
    """One event, with its state in the outbox, in Kafka and in each sink."""

    event_id: str
    event_type: str | None
    aggregate_id: str | None
    topic: str | None
    sequence: int | None = None
    created_at: datetime | None = None
    outbox: EventStatus | None = None
    records: list[RecordPosition] = field(default_factory=list)
    sinks: list[EventStatus] = field(default_factory=list)
    blockers: list[Blocker] = field(default_factory=list)
    decoded: str | None = None  # the start of its payload, if the record has it in another form than JSON
    due: datetime | None = None  # while it is scheduled
    table: str | None = None  # which of `outbox.tables` it comes from

    def sort_key(self) -> tuple[float, ...]:
        """Sorts by outbox order where it is known, else by topic order. An event with neither comes first."""
        first = self.records[0] if self.records else None
        sequence = -float("inf") if self.sequence is None else self.sequence
        return (sequence, first.at.timestamp(), first.offset) if first else (sequence, 0, 0)
