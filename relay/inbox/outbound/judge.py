"""Decides whether a failed call is its event's fault or an outage, and slows the calls down during one.

The witnesses are the other aggregates' calls. None can be rolled back, so none is made just to find out.
"""

import time
from dataclasses import dataclass

from relay.config import RetrySettings
from relay.inbox.apply.stored import FOR_OPERATORS, HoldState
from relay.inbox.outbound.endpoint import CallFailure, CallFault
from relay.inbox.outbound.queue import Call
from relay.runtime.loop import LONGEST_BACKOFF, jittered, retry_delay

# This many aggregates that fail with no success between them are an outage.
_OUTAGE_STREAK = 5
_LONGEST_STREAK = 1000
_PROBES = 8
# One aggregate's Retry-After is honoured in full. The others, who were not told, stay away for at most this long.
_LONGEST_PAUSE = 60.0


@dataclass
class Brake:
    """Lets one kind of call through in small rounds while the endpoint is down: first calls, or retries."""

    is_on: bool = False
    rounds: int = 0
    until: float = 0.0

    def allows(self, wanted: int) -> int:
        return wanted if not self.is_on else min(wanted, _PROBES) if time.monotonic() >= self.until else 0

    @property
    def newest_first(self) -> bool:
        """Every other round starts from the end of the queue, so that a run of bad events cannot hide the good."""
        return self.is_on and self.rounds % 2 == 0

    def let_through(self) -> None:
        if self.is_on:
            self.rounds += 1
            self.pause(jittered(self.rounds, 0.1, LONGEST_BACKOFF))

    def pause(self, seconds: float) -> None:
        self.is_on, self.until = True, max(self.until, time.monotonic() + min(seconds, _LONGEST_PAUSE))


class Judge:
    """One process's record of how its calls went."""

    def __init__(self, retry: RetrySettings) -> None:
        self._retry = retry
        self._witness_began = float("-inf")  # of the latest call that succeeded
        self._streak: dict[bytes, str] = {}  # the signature of each hold's failure since then
        self._refused: dict[bytes, str] = {}  # those of them that were parked for it
        self._waiting_since: float | None = None
        self.first_calls, self.retries = Brake(), Brake()
        self.last_waiting: Call | None = None
        self.wrongly_parked: list[bytes] = []  # for the dispatcher to undo

    @property
    def is_outage(self) -> bool:
        """Whether many aggregates fail in a row, or a few have for some seconds with no other to try."""
        if self._waiting_since is None:
            return False
        return len(self._streak) >= _OUTAGE_STREAK or time.monotonic() - self._waiting_since > LONGEST_BACKOFF

    def forget_failures(self) -> None:
        self._streak, self._refused, self._waiting_since = {}, {}, None
        self.first_calls, self.retries = Brake(), Brake()

    def judge(self, ended: list[Call]) -> None:
        """Gives each failed call its `state`."""
        for call in sorted(ended, key=lambda call: call.ended):
            if call.failure:
                call.state = self._state_after(call, call.failure)
            elif not call.is_repeat:
                self._witness_began = max(self._witness_began, call.began)
                self.forget_failures()
        for call in ended:
            if call.state and call.failure and call.digest in self.wrongly_parked:
                call.state = self._waiting(call, call.failure)

    def _state_after(self, call: Call, failure: CallFailure) -> HoldState:
        hold = call.hold
        fails_as_before = failure.signature in (hold.error or "")
        if failure.fault is CallFault.BAD_EVENT or (hold.is_parked and fails_as_before):
            return self._parked(failure, hold.attempts + 1)
        # An outage would have failed the witness too, and one that has ended would not fail this call.
        witnessed = fails_as_before and call.failed_at is not None and self._witness_began > call.failed_at
        call.failures = call.failures * fails_as_before + witnessed
        if not call.failures:
            self._add_to_streak(call, failure)
        if failure.fault is CallFault.REFUSED:
            if witnessed:
                return self._parked(failure, hold.attempts + 1)
            if not (fails_as_before or self._refuses_everyone(failure)):
                self._refused |= {} if hold.is_parked else {call.digest: failure.signature}
                return self._parked(failure, hold.attempts + 1)
        elif failure.fault is CallFault.FAILED and witnessed and call.failures >= self._retry.attempts:
            return self._parked(failure, call.failures)
        if not call.failures:
            self._waiting_since, self.last_waiting = self._waiting_since or time.monotonic(), call
            if len(self._streak) >= _OUTAGE_STREAK:
                (self.retries if hold.error else self.first_calls).pause(failure.retry_after)
        return self._waiting(call, failure)

    def _add_to_streak(self, call: Call, failure: CallFailure) -> None:
        self._streak[call.digest] = failure.signature
        if len(self._streak) > _LONGEST_STREAK:
            del self._streak[next(iter(self._streak))]

    def _refuses_everyone(self, failure: CallFailure) -> bool:
        if sum(signature == failure.signature for signature in self._streak.values()) < _OUTAGE_STREAK:
            return False
        for digest in [
            digest for digest, signature in self._refused.items() if signature == failure.signature
        ]:
            self.wrongly_parked.append(digest)
            del self._refused[digest]
        return True

    def _parked(self, failure: CallFailure, attempts: int) -> HoldState:
        delay = None if failure.description in FOR_OPERATORS else retry_delay(attempts, self._retry)
        delay = None if delay is None else max(delay, failure.retry_after)
        return HoldState(failure.description, attempts, delay, failure.traceback)

    def _waiting(self, call: Call, failure: CallFailure) -> HoldState:
        """A parked event stays parked with its own error, and uses no attempt."""
        hold = call.hold
        if failure.fault is CallFault.FAILED and call.failures:
            delay = jittered(call.failures, self._retry.backoff, self._retry.max_backoff)
        else:
            delay = jittered(1, LONGEST_BACKOFF if hold.error else 1, LONGEST_BACKOFF)
        delay = max(delay, failure.retry_after)
        if hold.is_parked:
            return HoldState(hold.error, hold.attempts, delay)
        return HoldState(failure.description, 0, delay, failure.traceback)
