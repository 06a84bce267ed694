"""Decides whether a failure is one event's or an outage.

An error about data is the event's at once. Any other makes the event a *suspect*. A suspect is blamed only if
it fails again just after another event, the *witness*, has succeeded: an outage would have failed that one too,
and an outage that has ended would not fail the suspect.
"""

import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from relay.errors.text import describe
from relay.inbox.consumer.records import Received
from relay.postgres.errors import is_about_data, is_temporary, sqlstate_of

PROCESS_DIED = "the process died while the handler had this event. Fix the handler, then retry the event"

# How long a success counts as evidence that the database works, in seconds.
_WITNESS_LIFETIME = 5.0
# After a failure that took this long, halving would cost more than going through the events in small groups.
_SLOW_FAILURE = 0.5
_FEW_EVENTS = 256
_MOST_SUSPECTS = 20_000
# An event that crashed the last process waits this long, so that other events can arrive as witnesses.
_PAUSE_AFTER_DEATH = 10.0


class AttemptFailure(Exception):
    """An attempt to apply some events has failed. `culprit` is the one that the handler had, if that is known."""

    def __init__(
        self, cause: Exception, culprit: Received | None = None, description: str | None = None
    ) -> None:
        self.cause, self.culprit = cause, culprit
        self.description = description or describe(cause)
        self.is_about_data = is_about_data(cause)
        self.traceback: str | None = None
        self.lost_connection = False
        self.seconds = 0.0
        self.sqlstate = state = sqlstate_of(cause)
        # A deadlock or a lock timeout may come from the locks that earlier events took in the transaction.
        self.is_contention = (state or "").startswith(("40", "55P03"))
        self.signature = f"SQLSTATE {state}" if state else self.description  # equal for failures of one kind


class Verdict(NamedTuple):
    """Why an event is set aside. One that `waits` is not parked, and its retries use no attempts."""

    error: str
    signature: str = ""
    waits: bool = False
    seconds: float = 0.0  # what the failure took, and so what a retry may cost
    traceback: str | None = None


@dataclass
class _Suspect:
    """The evidence against an event whose failure may also have been an outage."""

    failure: AttemptFailure
    failed_at: float
    not_before: float = 0.0
    has_turn: bool = False  # it may be tried once without a witness
    witnessed: bool = False  # a witness had just succeeded when its latest attempt began


class _Group(NamedTuple):
    """Events that failed together, for a reason that may be any one of them."""

    ids: set[str]
    signature: str | None  # None if the failure is no evidence against one of them
    failed_at: float
    chunk_size: int


class Blame:
    """One worker's record of failures and successes, from which it decides which events to park.

    It outlives transactions and connections. It goes by event id, because a record may be read more than once.
    """

    def __init__(self) -> None:
        self.verdicts: dict[str, Verdict] = {}
        self.streak = 0  # events blamed since one was applied
        self._suspects: dict[str, _Suspect] = {}
        self._group: _Group | None = None
        self._succeeded_at = self._database_worked_at = self._attempt_began = 0.0

    def attach_verdicts(self, events: list[Received]) -> None:
        """Gives each event the problem that it was blamed for in a transaction that did not commit."""
        for event in events if self.verdicts else ():
            if verdict := self.verdicts.get(event.id):
                event.problem = event.problem or verdict.error

    def chunk_size(self, events: list[Received]) -> int:
        """How many of these may be tried together."""
        if self._group and not self._group.ids.isdisjoint(event.id for event in events):
            return self._group.chunk_size
        return len(events)

    def first_suspect(self, events: list[Received]) -> Received | None:
        return next((e for e in events if e.id in self._suspects), None) if self._suspects else None

    def failure_of(self, suspect: Received) -> AttemptFailure:
        return self._suspects[suspect.id].failure

    def failed_at(self, event: Received) -> float:
        """When a suspect last failed, on the monotonic clock. Minus infinity for any other event."""
        return self._suspects[event.id].failed_at if event.id in self._suspects else float("-inf")

    def must_wait(self, event: Received) -> bool:
        """Whether a set-aside event waits for an outage to end, instead of being parked."""
        return event.id in self.verdicts and self.verdicts[event.id].waits

    def succeeded_since(self, moment: float) -> bool:
        """Whether a witness has succeeded since then, and so recently that it still counts."""
        return self._succeeded_at > max(moment, time.monotonic() - _WITNESS_LIFETIME)

    def may_try(self, event: Received) -> bool:
        """Whether the event may be attempted now. A suspect needs a recent witness, or a turn from `give_turn`."""
        suspect = self._suspects.get(event.id)
        return suspect is None or suspect.has_turn or self.succeeded_since(suspect.failed_at)

    def give_turn(self, event: Received, unless_failed_after: float) -> bool:
        """Allows a suspect one attempt without a witness, since there may be no other event. Returns whether it did."""
        suspect = self._suspects[event.id]
        suspect.has_turn = suspect.failed_at < unless_failed_after and suspect.not_before <= time.monotonic()
        return suspect.has_turn

    def attempting(self, events: list[Received]) -> None:
        """Notes the start of an attempt. A suspect is always attempted alone."""
        self._attempt_began = time.monotonic()
        if suspect := self._suspects.get(events[0].id):
            suspect.witnessed, suspect.has_turn = self.succeeded_since(suspect.failed_at), False

    def succeeded(self, events: list[Received], *, used_database: bool, as_witness: bool = False) -> None:
        """A handler that ignores an event runs no statement for it, which shows nothing about the database."""
        self._succeeded_at = time.monotonic()
        if used_database:
            self._database_worked_at = self._succeeded_at
        if not as_witness:
            self.streak = 0
        if self.first_suspect(events):  # a suspect succeeded, so it was an outage: clear every suspect
            self._suspects.clear()
            self._group = None

    def failed(
        self, events: list[Received], failure: AttemptFailure, *, is_set_aside: bool
    ) -> Received | None:
        """Records a failure. Returns the event that failed, or None if it may be any. A blamed event gets a
        `problem`.

        An event that `is_set_aside` already blocks no partition, so while it is only a suspect it waits in its
        hold.
        """
        now = time.monotonic()
        failure.seconds = now - self._attempt_began
        event = events[0] if len(events) == 1 else failure.culprit
        if event is None:
            self._failed_together(events, failure)
        elif failure.is_about_data or self._has_failed_around_a_witness(event, failure):
            waits = self._only_waits(event, failure)
            self._suspects.pop(event.id, None)
            self._group, self.streak = None, self.streak + 1
            self._set_verdict(event, failure, waits)
        else:
            self.suspect(event.id, failure, now)
            if is_set_aside:
                self._set_verdict(event, failure, waits=True)
        return event

    def suspect(self, event_id: str, failure: AttemptFailure, failed_at: float) -> None:
        self._suspects.pop(event_id, None)
        self._suspects[event_id] = _Suspect(failure, failed_at)
        if len(self._suspects) > _MOST_SUSPECTS:
            del self._suspects[next(iter(self._suspects))]

    def suspect_of_death(
        self, event_id: str, failure: AttemptFailure, died_at: float, *, has_turn: bool
    ) -> None:
        """Makes a suspect of an event that an earlier process was handling when it died."""
        if event_id not in self._suspects:
            pause_end = time.monotonic() + _PAUSE_AFTER_DEATH
            self._suspects[event_id] = _Suspect(failure, died_at, pause_end, has_turn)

    def committed(self, events: Collection[Received], applied: Iterable[Received]) -> None:
        """Forgets the evidence about events that are now applied or set aside. One that waits stays a suspect."""
        for event in events if self.verdicts else ():
            self.verdicts.pop(event.id, None)
        for event in applied if self._suspects else ():
            self._suspects.pop(event.id, None)
        if self._group:
            self._group.ids.difference_update(event.id for event in events)
            self._group = self._group if self._group.ids else None

    def _set_verdict(self, event: Received, failure: AttemptFailure, waits: bool) -> None:
        event.problem = failure.description
        self.verdicts[event.id] = Verdict(
            failure.description, failure.signature, waits, failure.seconds, failure.traceback
        )

    def _only_waits(self, event: Received, failure: AttemptFailure) -> bool:
        """Whether a blamed event waits instead of being parked: its failure may pass, or may yet be an outage."""
        if failure.is_about_data or failure.lost_connection:
            return False
        earlier = self._suspects.get(event.id) or self._group
        is_unproven = bool(failure.sqlstate and earlier and self._database_worked_at < earlier.failed_at)
        return is_unproven or is_temporary(failure.cause)

    def _has_failed_around_a_witness(self, event: Received, failure: AttemptFailure) -> bool:
        if suspect := self._suspects.get(event.id):
            # A failure of a new kind may be an outage that began after the witness.
            before = suspect.failure
            is_same_kind = (before.sqlstate, before.lost_connection) == (
                failure.sqlstate,
                failure.lost_connection,
            )
            return suspect.witnessed and is_same_kind
        group = self._group
        if not (group and event.id in group.ids and group.signature == failure.signature):
            return False
        return self._succeeded_at > max(group.failed_at, self._attempt_began - _WITNESS_LIFETIME)

    def _failed_together(self, events: list[Received], failure: AttemptFailure) -> None:
        count = len(events)
        if failure.lost_connection or failure.seconds >= _SLOW_FAILURE:
            chunk_size = 1 if count <= _FEW_EVENTS else count // 64
        else:
            chunk_size = count // 2
        # Lost connections and lock conflicts can repeat by chance, so they are no evidence against an event.
        signature = None if failure.lost_connection or failure.is_contention else failure.signature
        self._group = _Group({event.id for event in events}, signature, time.monotonic(), chunk_size)


def names_of(event: Received) -> dict[str, object]:
    """The fields that identify an event in a log line."""
    aggregate = event.aggregate_id and event.aggregate_id[:200]
    return {"topic": event.topic, "aggregate_id": aggregate, "event_id": event.id[:200]}
