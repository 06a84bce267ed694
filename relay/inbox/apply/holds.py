"""A sink's holds: parked events, and the later events of their aggregates, stored as raw records."""

import random
from collections.abc import Callable
from typing import NamedTuple

from relay.config import RetrySettings
from relay.formats import SchemaNeeded
from relay.inbox.apply.applier import Applier
from relay.inbox.apply.blame import PROCESS_DIED, Blame, Verdict
from relay.inbox.apply.outcome import BatchOutcome
from relay.inbox.apply.stored import (
    FOR_OPERATORS,
    RELEASED,
    Hold,
    HoldState,
    StoredEvent,
    remove_events,
    restore,
)
from relay.inbox.apply.table import positions
from relay.inbox.consumer.records import UNREADABLE_HEADERS, Received, RecordReader
from relay.postgres.arrays import byteas, integers, texts
from relay.postgres.connection import Connection
from relay.postgres.queries import Queries
from relay.runtime.loop import LONGEST_BACKOFF, retry_delay

_MOST_HOLDS = 1000


class HoldCounts(NamedTuple):
    """Counts of a sink's holds. `waiting` counts aggregates, whose events are among the `held`.

    `queued` counts the events that only wait for their call. They are not `held`.
    """

    parked: int
    held: int
    oldest_age: float
    due: bool
    waiting: int
    queued: int
    queued_age: float


class Retried(NamedTuple):
    """The result of one round of retries."""

    outcome: BatchOutcome
    tried: list[Received]
    stopped: list[Received]  # the events that were parked, or began to wait
    schemas_needed: list[SchemaNeeded]  # their holds were not tried, and are still due


def count_holds(conn: Connection, queries: Queries) -> HoldCounts:
    return HoldCounts(*conn.run(queries["hold_counts"]).fetchall()[0])


class SinkHolds:
    """Sets events aside in a batch's transaction, and retries them in transactions of their own."""

    def __init__(
        self, queries: Queries, reader: RecordReader, retry: RetrySettings, blame: Blame, *, for_calls: bool
    ) -> None:
        self._for_calls = for_calls
        self._queries, self._reader, self._retry, self._blame = queries, reader, retry, blame

    def lock(self, conn: Connection, events: list[Received]) -> tuple[set[str], set[bytes]]:
        """Locks the events' open holds. Returns ids that are set aside or discarded, and those holds.

        The ids include every such id among these events. The caller must have locked the offsets: parking an event
        moves an offset, so the answer then stays true until the commit.
        """
        # If few ids are set aside, fetching them all is cheaper than looking up each of the batch's.
        few = len(events) // 4
        [(any_hold, ids)] = conn.run(self._queries["anything_aside"], limit=few + 1)
        holds = set()
        if any_hold:
            wanted = byteas(sorted(set(map(self._reader.hold_of, events))))
            locking = self._queries["keep_holds_open" if self._for_calls else "lock_holds"]
            holds = {hold for (hold,) in conn.run(locking, holds=wanted)}
        if any_hold or len(ids) > few:
            return self.ids_set_aside(conn, events), holds
        return set(ids), holds

    def ids_set_aside(self, conn: Connection, events: list[Received]) -> set[str]:
        """Those of the events' ids that are parked, held or discarded."""
        return {
            id
            for (id,) in conn.run(self._queries["already_parked"], ids=texts([event.id for event in events]))
        }

    def set_aside(self, conn: Connection, events: list[Received], open_holds: set[bytes]) -> list[Received]:
        """Stores the events in their holds, and returns those that stopped one. No event's content can make it fail."""
        heads = _heads([event for event in events if self._reader.hold_of(event) not in open_holds])
        states = {h: self._state_after(e, None) if e.problem else RELEASED for h, e in heads.items()}
        conn.run(self._queries["open_holds"], **_state_columns(states), for_calls=self._for_calls)
        headers = [(place, *header) for place, event in enumerate(events, 1) for header in event.raw_headers]
        stored = conn.run(
            self._queries["set_aside"],
            **positions(events),
            holds=byteas([event.hold for event in events]),
            timestamps=integers(event.timestamp for event in events),
            keys=byteas([event.key for event in events]),
            values=byteas([event.value for event in events]),
            unreadable=integers(int(event.problem == UNREADABLE_HEADERS) for event in events),
            header_places=integers(place for place, _, _ in headers),
            header_names=byteas([name.encode() for _, name, _ in headers]),
            header_values=byteas([value for _, _, value in headers]),
        )
        if stored.rowcount < len(events):  # another member has just set aside a repeat, under another key
            conn.run(self._queries["close_empty_holds"], holds=byteas(list(heads)))
        return [event for event in heads.values() if event.problem]

    def begin_retries(self, conn: Connection, most: int) -> list[bytes]:
        """Claims the holds that are due. It runs outside a transaction, so that a crash in `retry` is counted."""
        due = conn.run(self._queries["begin_retries"], limit=min(most, _MOST_HOLDS), died=PROCESS_DIED)
        return [hold for (hold,) in due]

    def uncount_retries(self, conn: Connection, holds: list[bytes]) -> None:
        """Undoes `begin_retries`, so that the unfinished retries are not taken for crashes."""
        conn.run(self._queries["uncount_retries"], holds=byteas(holds))

    def retry(
        self,
        conn: Connection,
        applier: Applier,
        due: list[bytes],
        most: int,
        budget: int,
        out_of_time: Callable[[], bool],
    ) -> Retried:
        """Tries the oldest event of each hold, or as many as fit of one that is being released."""
        locked = conn.run(self._queries["lock_retried_holds"], holds=byteas(due))
        holds = {hold: Hold(*rest) for hold, *rest in locked}
        limits = integers(1 if h.error or h.deaths else max(most // len(holds), 1) for h in holds.values())
        rows = conn.run(
            self._queries["oldest_events"], holds=byteas(list(holds)), limits=limits, budget=budget
        )
        stored: dict[Received, StoredEvent] = {}
        needed: dict[bytes, SchemaNeeded] = {}
        for row in rows:
            if (digest := row[2]) not in needed:
                try:
                    restored = restore(self._reader.read, row, holds[digest])
                    stored[restored.event] = restored
                except SchemaNeeded as schema:
                    needed[digest] = schema
        events = list(stored)
        outcome = applier.apply(conn, events, set(), set(), out_of_time, retrying=True)
        tried, aside = events[: outcome.count], set(outcome.aside)
        remove_events(conn, self._queries, [stored[event] for event in tried if event not in aside])
        accepting = [event.hold for event in events if stored[event].accepts_collision]

        failed, states, stopped = _heads(outcome.aside), {}, []
        for digest, oldest in _heads(tried).items():
            states[digest] = RELEASED
            if head := failed.get(digest):
                before = holds[digest] if head is oldest else None
                states[digest] = self._state_after(head, before)
                if not (before and before.error and before.attempts == states[digest].attempts):
                    stopped.append(head)
        conn.run(self._queries["update_holds"], **_state_columns(states), accepting=byteas(accepting))
        self.uncount_retries(conn, [digest for digest in holds if digest not in states])
        conn.run(self._queries["close_empty_holds"], holds=byteas(list(holds)))
        return Retried(outcome, tried, stopped, list(needed.values()))

    def _state_after(self, event: Received, before: Hold | None) -> HoldState:
        """The state of a hold whose oldest event has just failed. `before` is given if that was a retry."""
        verdict = self._blame.verdicts.get(event.id) or Verdict(event.problem or "")
        attempts = before.attempts if before else 0
        fails_as_before = before and before.is_parked and verdict.signature in (before.error or "")
        if verdict.waits and not fails_as_before:
            # A failure that is slow is repeated seldom, since the sink does nothing else meanwhile.
            delay = (LONGEST_BACKOFF if before else 1) * random.uniform(0.5, 1) + 4 * verdict.seconds
            if before and before.is_parked:
                return HoldState(before.error, attempts, delay)
            return HoldState(event.problem, attempts, delay, verdict.traceback)
        backoff = None if event.problem in FOR_OPERATORS else retry_delay(attempts + 1, self._retry)
        return HoldState(event.problem, attempts + 1, backoff, verdict.traceback)


def _state_columns(states: dict[bytes, HoldState]) -> dict[str, object]:
    return {
        "holds": byteas(list(states)),
        "errors": texts([state.error for state in states.values()]),
        "tracebacks": texts([state.traceback for state in states.values()]),
        "attempts": integers(state.attempts for state in states.values()),
        "delays": [state.delay for state in states.values()],
    }


def _heads(events: list[Received]) -> dict[bytes, Received]:
    """The first of these events in each hold."""
    heads: dict[bytes, Received] = {}
    for event in events:
        assert event.hold
        heads.setdefault(event.hold, event)
    return heads
