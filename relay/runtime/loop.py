"""What the daemon runs, and how a loop waits out an outage."""

import random
import time
from threading import Event
from typing import Protocol, runtime_checkable

import psycopg
import structlog

from relay.config import RetrySettings
from relay.errors import ConfigError, KafkaUnavailable, Refusal, RelayError
from relay.errors.text import describe
from relay.postgres.errors import is_about_data
from relay.runtime import metrics

log = structlog.get_logger()

LONGEST_BACKOFF = 5.0
_REMINDER_INTERVAL = 300.0
_ROTATION_TIME = 10.0


class Loop(Protocol):
    """Work that the supervisor repeats on a thread of its own. `close` follows the last step, on that thread."""

    name: str

    def step(self) -> float:
        """Does a bounded piece of work, and returns the seconds to wait before the next. May raise."""

    def recover(self) -> None:
        """Called after a step that raised, to close connections and drop state that the failure may have spoiled."""

    def close(self) -> None: ...


@runtime_checkable
class Delegating(Protocol):
    """A loop that hands jobs to another thread. The health check counts it as stalled while a job is stuck."""

    def job_started(self) -> float | None:
        """When the unfinished job began, on the monotonic clock. Called from any thread."""


def jittered(attempt: int, first: float, longest: float) -> float:
    return min(longest, first * 2.0 ** min(attempt - 1, 40)) * random.uniform(0.5, 1)


def retry_delay(attempts: int, settings: RetrySettings) -> float | None:
    """Seconds until a parked event's next try, or None once it waits for an operator."""
    if attempts >= settings.attempts:
        return None
    return jittered(attempts, settings.backoff, settings.max_backoff)


class Outage:
    """One loop's current run of failures. Logs its start, a reminder every few minutes, and its end."""

    def __init__(self, loop: str) -> None:
        self._loop = loop
        self._has_worked = False
        self._failures = 0
        self._since = 0.0
        self._tolerated_until: float | None = None
        self._logged: dict[str, float] = {}
        metrics.OUTAGE.labels(loop).set(0)

    def failed(self, error: Exception, **fields: object) -> float:
        """Returns the seconds to back off, or raises an error that waiting cannot fix. `fields` are logged."""
        now = time.monotonic()
        if not isinstance(error, RelayError):
            self._tolerated_until = None
        elif not (isinstance(error, ConfigError) and self._may_pass(now)):
            raise error
        if not self._failures:
            self._since = now
            metrics.OUTAGE.labels(self._loop).set(1)
        self._failures += 1
        kind = kind_of(error)
        metrics.ERRORS.labels(kind).inc()
        if now - self._logged.get(kind, -_REMINDER_INTERVAL) >= _REMINDER_INTERVAL:
            self._logged[kind] = now
            trace = error if kind == "internal" else None
            log.error("outage", loop=self._loop, kind=kind, error=describe(error), **fields, exc_info=trace)
        return jittered(self._failures, 0.1, LONGEST_BACKOFF)

    def _may_pass(self, now: float) -> bool:
        """Whether to wait out a ConfigError.

        A loop that has worked always does. One that has failed since its start does for a few seconds, because it
        may have read a secret's files while they were being replaced.
        """
        if self._failures and self._tolerated_until is None:
            self._tolerated_until = now + _ROTATION_TIME
        return self._has_worked or now < (self._tolerated_until or 0)

    def over(self) -> None:
        self._has_worked = True
        if self._failures:
            log.info("outage_over", loop=self._loop, seconds=round(time.monotonic() - self._since, 1))
            metrics.OUTAGE.labels(self._loop).set(0)
            self._failures = 0
            self._logged.clear()


def kind_of(error: Exception) -> str:
    """Its label in relay_errors_total."""
    if isinstance(error, KafkaUnavailable):
        return "kafka"
    if isinstance(error, psycopg.Error):
        return "database"
    if isinstance(error, ConfigError | Refusal):
        return "configuration"
    return "internal" if is_about_data(error) else "unavailable"


class Service(Protocol):
    """The publisher, a sink, or anything else that the daemon runs."""

    loops: list[Loop]
    stopping: Event
    linger: float  # how long it may go on after SIGTERM to finish its backlog

    def leftovers(self) -> list[str] | None:
        """For a drain: None while there is work that can be done, then a line for each thing that needs attention."""
