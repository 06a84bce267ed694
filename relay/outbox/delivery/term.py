"""What the threads of a transactional publisher share while it owns the outbox, and its names in Kafka."""

import threading
from dataclasses import dataclass, field
from operator import attrgetter

from relay.kafka.groups import BATCH_GROUP_PREFIX
from relay.outbox.batch import Row
from relay.outbox.store.intents import Intent

_EVENT = attrgetter("order", "event_id")


def kafka_name(identity: str, sender: str) -> str:
    """A sender's group, and the start of its transactional ids."""
    return f"{BATCH_GROUP_PREFIX}{identity}.{sender}"


@dataclass
class Term:
    """One unbroken time as the owner. It begins with no batch in doubt, and any doubt ends it."""

    identity: str
    token: int
    inherited: dict[str, Intent]  # each sender's last intent when the term began
    is_over: bool = False
    was_fenced: bool = False
    _finished: dict[str, int] = field(default_factory=dict)
    _committing: dict[str, list[Row]] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def reserve(self, sender: str, rows: list[Row]) -> bool:
        """Returns False if the term is over, or if another sender is committing one of these rows.

        That sender has then lost its connection, and with it its lanes, and may not know yet.
        """
        with self._lock:
            taken = {event for others in self._committing.values() for event in map(_EVENT, others)}
            if self.is_over or (taken and not taken.isdisjoint(map(_EVENT, rows))):
                return False
            self._committing[sender] = rows
            return True

    def release(self, sender: str, last_number: int) -> None:
        """From here on, only the settlement in PostgreSQL keeps other senders from the batch's rows."""
        with self._lock:
            self._finished[sender] = last_number
            self._committing.pop(sender, None)

    def finished(self) -> dict[str, int]:
        """The number of each sender's last finished batch. A crash of PostgreSQL may have undone its settlement."""
        with self._lock:
            return {sender: intent.number for sender, intent in self.inherited.items()} | self._finished


class Ownership:
    """Where the owner's loop puts each new term, and the senders find it."""

    def __init__(self) -> None:
        self.senders: list[str] = []
        self.latest: Term | None = None

    @property
    def term(self) -> Term | None:
        term = self.latest
        return None if term is None or term.is_over else term

    def end_term(self) -> None:
        if term := self.latest:
            term.is_over = True
