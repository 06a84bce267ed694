"""A sink's holds: parked events, and the later events of their aggregates, stored as raw records."""

import random
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import psycopg

from relay.config import RetrySettings
from relay.formats import SchemaNeeded
from relay.inbox.apply.applier import Applier
from relay.inbox.apply.blame import PROCESS_DIED, Blame, Verdict
from relay.inbox.apply.collisions import ID_COLLISION, was_renamed
from relay.inbox.apply.outcome import BatchOutcome
from relay.inbox.apply.table import positions
from relay.inbox.consumer.records import UNREADABLE_HEADERS, Received, RecordReader
from relay.postgres.arrays import byteas, integers, texts
from relay.postgres.connection import Connection
from relay.postgres.queries import Queries
from relay.runtime.loop import LONGEST_BACKOFF, retry_delay

_MOST_HOLDS = 1000
# A timed retry of one of these would apply an event that an operator must approve, or crash the process.
_FOR_OPERATORS = (UNREADABLE_HEADERS, ID_COLLISION, PROCESS_DIED)
# The first crash may be another hold's fault. After it the hold is retried alone, and two more crashes park it.
_UNFINISHED_RETRIES_TO_PARK = 3


class HoldCounts(NamedTuple):
    """Counts of a sink's holds. `waiting` counts aggregates, whose events are among the `held`."""

    parked: int
    held: int
    oldest_age: float
    due: bool
    waiting: int


class _Hold(NamedTuple):
    """A hold's row, as read at the start of its retry."""

    error: str | None
    attempts: int
    deaths: int  # earlier retries that never finished
    accepts_collisions: bool

    @property
    def is_parked(self) -> bool:
        return self.error is not None and self.attempts > 0


class _HoldState(NamedTuple):
    """A hold's next state. Without an error it is being released; with an error and no attempts, it waits."""

    error: str | None
    attempts: int
    delay: float | None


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

    def __init__(self, queries: Queries, reader: RecordReader, retry: RetrySettings, blame: Blame) -> None:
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
            holds = {hold for (hold,) in conn.run(self._queries["lock_holds"], holds=wanted)}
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
        """Stores the events in their holds, and returns those that opened one. No event's content can make it fail."""
        heads = _heads([event for event in events if self._reader.hold_of(event) not in open_holds])
        states = {hold: self._state_after(event, None) for hold, event in heads.items()}
        conn.run(self._queries["open_holds"], **_state_columns(states))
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
        return list(heads.values())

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
        holds = {hold: _Hold(*rest) for hold, *rest in locked}
        limits = integers(1 if h.error or h.deaths else max(most // len(holds), 1) for h in holds.values())
        rows = conn.run(
            self._queries["oldest_events"], holds=byteas(list(holds)), limits=limits, budget=budget
        )
        row_ids: dict[Received, int] = {}
        renamed, corrected, accepting = set(), [], []
        needed: dict[bytes, SchemaNeeded] = {}
        for row_id, event_id, digest, *record, names, values, is_corrected in rows:
            if digest in needed:
                continue
            hold = holds[digest]
            headers = list(zip(map(bytes.decode, names or ()), values or (), strict=True))
            try:
                # A record with unreadable headers is applied without them only when an operator retries it.
                event = self._reader.read(*record, None if names == [] and not hold.error else headers)  # type: ignore[call-arg]
            except SchemaNeeded as schema:
                needed[digest] = schema
                continue
            event.hold, row_ids[event] = digest, row_id
            if was_renamed(event, event_id):
                event.id = event_id
                if hold.error == ID_COLLISION:
                    accepting.append(digest)
                elif not (hold.error or hold.accepts_collisions):
                    event.problem = event.problem or ID_COLLISION
            elif event.id != event_id:
                renamed.add(event)
            if hold.deaths >= (1 if hold.error == PROCESS_DIED else _UNFINISHED_RETRIES_TO_PARK):
                event.problem = PROCESS_DIED
            corrected += [row_id] * is_corrected
        events = list(row_ids)
        outcome = applier.apply(conn, events, set(), set(), out_of_time, retrying=True)
        tried, aside = events[: outcome.count], set(outcome.aside)
        gone = [event for event in tried if event not in aside]
        if corrected:
            self._keep_fingerprints(conn, corrected)
        conn.run(
            self._queries["remove_events"],
            ids=integers(row_ids[event] for event in gone if event not in renamed),
            renamed=integers(row_ids[event] for event in gone if event in renamed),
        )

        failed, states, stopped = _heads(outcome.aside), {}, []
        for digest, oldest in _heads(tried).items():
            states[digest] = _HoldState(None, 0, 0.0)
            if head := failed.get(digest):
                before = holds[digest] if head is oldest else None
                states[digest] = self._state_after(head, before)
                if not (before and before.error and before.attempts == states[digest].attempts):
                    stopped.append(head)
        conn.run(self._queries["update_holds"], **_state_columns(states), accepting=byteas(accepting))
        self.uncount_retries(conn, [digest for digest in holds if digest not in states])
        conn.run(self._queries["close_empty_holds"], holds=byteas(list(holds)))
        return Retried(outcome, tried, stopped, list(needed.values()))

    def _keep_fingerprints(self, conn: Connection, row_ids: list[int]) -> None:
        # A sink's role need not have the right to update the inbox. Without it, a repeat counts as a collision.
        with suppress(psycopg.errors.InsufficientPrivilege), conn.transaction():
            conn.run(self._queries["keep_fingerprints"], ids=integers(row_ids))

    def _state_after(self, event: Received, before: _Hold | None) -> _HoldState:
        """The state of a hold whose oldest event has just failed. `before` is given if that was a retry."""
        verdict = self._blame.verdicts.get(event.id) or Verdict(event.problem or "")
        attempts = before.attempts if before else 0
        fails_as_before = before and before.is_parked and verdict.signature in (before.error or "")
        if verdict.waits and not fails_as_before:
            # A failure that is slow is repeated seldom, since the sink does nothing else meanwhile.
            delay = (LONGEST_BACKOFF if before else 1) * random.uniform(0.5, 1) + 4 * verdict.seconds
            return _HoldState(before.error if before and before.is_parked else event.problem, attempts, delay)
        timed = event.problem not in _FOR_OPERATORS
        return _HoldState(
            event.problem, attempts + 1, retry_delay(attempts + 1, self._retry) if timed else None
        )


def _state_columns(states: dict[bytes, _HoldState]) -> dict[str, object]:
    return {
        "holds": byteas(list(states)),
        "errors": texts([state.error for state in states.values()]),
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
