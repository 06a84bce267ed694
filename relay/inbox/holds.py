"""Parked events and the later ones that they hold, kept in the database as bytes."""

from collections.abc import Callable
from typing import NamedTuple

from relay.arrays import byteas, integers, texts
from relay.config import RetrySettings
from relay.database import Connection
from relay.inbox.apply import Applier, Outcome
from relay.inbox.records import UNREADABLE_HEADERS, Reader, Received
from relay.inbox.table import positions
from relay.loop import retry_delay
from relay.queries import Queries

_MOST_HOLDS = 1000


class HoldCounts(NamedTuple):
    parked: int
    held: int
    oldest_age: float
    due: bool


def count_holds(conn: Connection, queries: Queries) -> HoldCounts:
    return HoldCounts(*conn.run(queries["hold_counts"]).fetchall()[0])


class Holds:
    def __init__(self, queries: Queries, reader: Reader, retry: RetrySettings) -> None:
        self._queries, self._reader, self._retry = queries, reader, retry

    def lock(self, conn: Connection, events: list[Received]) -> tuple[set[str], set[bytes]]:
        """The ids among these that are already set aside, and their open holds, locked until the commit."""
        wanted = byteas(sorted(set(map(self._reader.hold_of, events))))
        holds = {hold for (hold,) in conn.run(self._queries["lock_holds"], holds=wanted)}
        known = conn.run(self._queries["already_parked"], ids=texts([event.id for event in events]))
        return {id for (id,) in known}, holds

    def set_aside(self, conn: Connection, events: list[Received], open_holds: set[bytes]) -> list[Received]:
        """Returns the events that opened a hold. Nothing in an event can make this fail."""
        heads = _heads([event for event in events if self._reader.hold_of(event) not in open_holds])
        conn.run(
            self._queries["open_holds"],
            holds=byteas(list(heads)),
            errors=texts([event.problem for event in heads.values()]),
            delays=[self._delay(event, 1) for event in heads.values()],
        )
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

    def _delay(self, event: Received, tries: int) -> float | None:
        # A timed retry would pass, and apply the record without its headers.
        return None if event.problem == UNREADABLE_HEADERS else retry_delay(tries, self._retry)

    def retry(
        self, conn: Connection, applier: Applier, most: int, budget: int, out_of_time: Callable[[], bool]
    ) -> tuple[Outcome, list[Received]] | None:
        """Tries the holds that are due. Returns the outcome and the events that failed, or None if none is due."""
        due = conn.run(self._queries["lock_due_holds"], limit=min(most, _MOST_HOLDS)).fetchall()
        if not due:
            return None
        attempts = {hold: tries for hold, _, tries in due}
        limits = integers(1 if is_parked else max(most // len(due), 1) for _, is_parked, _ in due)
        rows = conn.run(
            self._queries["oldest_events"], holds=byteas(list(attempts)), limits=limits, budget=budget
        )
        parked = {hold for hold, is_parked, _ in due if is_parked}
        row_ids: dict[Received, int] = {}
        renamed: set[Received] = set()
        for row_id, event_id, hold, topic, partition, offset, timestamp, key, value, names, values in rows:
            headers = list(zip(map(bytes.decode, names or ()), values or (), strict=True))
            # Only an operator's retry of that very record does without its headers.
            unreadable = names == [] and hold not in parked
            event = self._reader.read(
                topic, partition, offset, timestamp, key, value, None if unreadable else headers
            )
            event.hold, row_ids[event] = hold, row_id
            if event.id != event_id:
                renamed.add(event)
        events = list(row_ids)
        outcome = applier.apply(conn, events, set(), set(), out_of_time)
        tried, aside = events[: outcome.count], set(outcome.aside)
        gone = [event for event in tried if event not in aside]
        conn.run(
            self._queries["remove_events"],
            ids=integers(row_ids[event] for event in gone if event not in renamed),
            renamed=integers(row_ids[event] for event in gone if event in renamed),
        )

        failed = _heads(outcome.aside)
        states: dict[bytes, tuple[str | None, int, float | None]] = {}
        for hold, oldest in _heads(tried).items():
            if head := failed.get(hold):
                tries = attempts[hold] + 1 if head is oldest else 1
                states[hold] = head.problem, tries, self._delay(head, tries)
            else:
                states[hold] = None, 0, 0.0
        errors, tries_so_far, delays = (
            (list(column) for column in zip(*states.values(), strict=True)) if states else ([], [], [])
        )
        conn.run(
            self._queries["update_holds"],
            holds=byteas(list(states)),
            errors=texts(errors),
            attempts=tries_so_far,
            delays=delays,
        )
        conn.run(self._queries["close_empty_holds"], holds=byteas(list(attempts)))
        return outcome, list(failed.values())


def _heads(events: list[Received]) -> dict[bytes, Received]:
    heads: dict[bytes, Received] = {}
    for event in events:
        assert event.hold
        heads.setdefault(event.hold, event)
    return heads
