"""The step of a sink that calls out: record the calls that have ended, claim more, start them."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from threading import Event

import psycopg
import structlog

from relay.config import Settings
from relay.config.formats import FORMATS
from relay.errors import Unavailable
from relay.errors.text import describe
from relay.inbox.apply.blame import names_of
from relay.inbox.apply.outcome import BatchOutcome
from relay.inbox.apply.report import log_stopped, observe_ages, report
from relay.inbox.consumer.records import Received
from relay.inbox.handlers.python import import_handler
from relay.inbox.outbound.endpoint import Endpoint
from relay.inbox.outbound.function import FunctionEndpoint
from relay.inbox.outbound.judge import Judge
from relay.inbox.outbound.queue import LEASE, Call, CallQueue, Claim
from relay.inbox.outbound.threads import CallThreads
from relay.inbox.outbound.webhook import Webhook
from relay.postgres.connection import Connection, opening
from relay.postgres.link import CheckedLink
from relay.runtime import metrics
from relay.runtime.loop import LONGEST_BACKOFF, Outage

log = structlog.get_logger()

_POLL = 0.25
_LOCKED_POLL = 0.02
_RENEWAL_INTERVAL = LEASE / 5
# Leases run out while the database is down. Their holders get this long to come back before anybody takes over.
_TIME_TO_RECONNECT = LONGEST_BACKOFF + 2
_TIME_TO_EXIT = 0.5


def build_endpoint(settings: Settings, sink: str) -> Endpoint:
    """The function or webhook that the settings name. Raises ConfigError if it cannot be used."""
    own, prefix = settings.sinks[sink], f"sinks.{sink}"
    if own.webhook:
        is_json = FORMATS[own.format].is_json
        return Webhook(own.webhook, f"{prefix}.webhook", connections=own.concurrency, is_json=is_json)
    function = import_handler(own.call or "", f"{prefix}.call", settings.directory, "event")
    return FunctionEndpoint(function, own.handler_timeout)


class Dispatcher:
    """The loop that makes one sink's calls in this process. It needs only the database.

    An aggregate's next event is claimed only after the result of the one before it has been committed.
    """

    def __init__(self, settings: Settings, sink: str, stopping: Event) -> None:
        self.name = f"sink-{sink}-calls"
        self._stopping = stopping
        self._sink, self._own, self._grace = sink, settings.sinks[sink], settings.daemon.grace
        self.wake = Event()  # set when a call has ended, or this process has stored events
        endpoint = build_endpoint(settings, sink)
        self._threads = CallThreads(self.name, endpoint, self._span(), self.wake.set)
        self._queue = CallQueue(settings, sink, may_crash=endpoint.may_crash)
        self._link = CheckedLink(settings.database, self._queue.prepare)
        self._begin = opening(settings.database.timeout, idle=LEASE, index_plans=True)
        self._judge, self._outage = Judge(settings.retry), Outage(f"sink-{sink}-endpoint")
        self._unrecorded: list[Call] = []
        self._unstarted: list[Call] = []
        self._next_renewal = self._next_retry = self._last_contact = self._in_contact_since = 0.0

    def _span(self) -> Callable[[list[Received]], AbstractContextManager[None]]:
        if not self._own.spans:
            return lambda _: nullcontext()
        from relay.inbox.handlers.spans import span_of

        return span_of

    def step(self) -> float:
        self.wake.wait(_LOCKED_POLL if self._unrecorded else _POLL)
        self._cycle(claims=not self._stopping.is_set())  # a stop may have come during the wait
        return 0

    def _cycle(self, *, claims: bool) -> None:
        self.wake.clear()
        self._collect(self._threads.ended())
        conn, now = self._link.open(), time.monotonic()
        with conn.atomic(self._begin):
            settled, outcome = self._settle(conn)
            leased = [call.digest for call in self._leased() if call not in settled]
            renewed = now >= self._next_renewal and leased and self._queue.renew(conn, leased)
            claimed = self._claim(conn, leased) if claims else []
        self._next_renewal = now + _RENEWAL_INTERVAL if renewed else self._next_renewal
        self._note_contact()
        self._unrecorded = [call for call in self._unrecorded if call not in settled]
        self._judge.wrongly_parked.clear()
        self._unstarted += map(self._queue.read, claimed)
        if claims and not self._stopping.is_set():  # `close` gives back what a slow claim has brought
            self._start(conn)
        self._report(settled, outcome)
        self._follow_outage(conn)

    def _leased(self) -> list[Call]:
        return [*self._threads.running, *self._unstarted, *self._unrecorded]

    def _collect(self, ended: list[Call]) -> None:
        self._judge.judge(ended)
        self._unrecorded += ended
        if made := [call for call in ended if call.began]:
            metrics.CALL_TIME.observe(self._sink, [call.ended - call.began for call in made])
            metrics.FAILED_CALLS.labels(self._sink).inc(sum(bool(call.failure) for call in made))

    def _settle(self, conn: Connection) -> tuple[list[Call], BatchOutcome]:
        settled = self._queue.settle(conn, self._unrecorded) if self._unrecorded else ([], BatchOutcome())
        if self._judge.wrongly_parked:
            self._queue.unpark(conn, self._judge.wrongly_parked)
        return settled

    def _claim(self, conn: Connection, leased: list[bytes]) -> list[Claim]:
        """Retries come first, but get at most half of the threads, since they may all wait for a timeout."""
        running, now = self._threads.running, time.monotonic()
        if self._unstarted or any(call.alone for call in running):
            return []
        in_contact = (
            now - self._last_contact < LEASE / 2 and now - self._in_contact_since > _TIME_TO_RECONNECT
        )
        claim = partial(self._queue.claim, conn, own=leased, may_take_over=in_contact)
        free, claimed = self._own.concurrency - len(running), []
        share = max(self._own.concurrency // 2, 1) - sum(bool(call.hold.error) for call in running)
        brake = self._judge.retries
        if now >= self._next_retry and (most := brake.allows(min(free, share))) > 0:
            if claimed := claim(most, retries=True, newest=brake.newest_first):
                brake.let_through()
            # A lone thread takes turns, so that retries which are always due do not keep it.
            if len(claimed) < most or self._own.concurrency == 1:
                self._next_retry = now + _POLL
        brake = self._judge.first_calls
        if (most := brake.allows(free - len(claimed))) > 0 and (
            firsts := claim(most, retries=False, newest=brake.newest_first)
        ):
            brake.let_through()
            claimed += firsts
        return claimed

    def _start(self, conn: Connection) -> None:
        """Starts the claimed calls. One that may crash the process waits until nothing else is at stake."""
        for call in sorted(self._unstarted, key=lambda call: call.alone):
            call.is_repeat = call.stored.has_new_id and self._queue.is_done(conn, call.event)
            if call.failure or call.is_repeat:
                self._collect([call])
            elif call.alone and (self._threads.running or self._unrecorded):
                continue
            elif not call.alone or self._queue.count_call(conn, call):
                self._threads.start(call)
            self._unstarted.remove(call)

    def _note_contact(self) -> None:
        now = time.monotonic()
        if now - self._last_contact > LEASE / 2:
            self._in_contact_since = now
        self._last_contact = now

    def _report(self, settled: list[Call], outcome: BatchOutcome) -> None:
        parked: list[Received] = []
        waiting: list[Received] = []
        for call in settled:
            if call.state and not (call.hold.error and call.state.attempts == call.hold.attempts):
                call.event.problem = call.state.error
                (parked if call.state.attempts else waiting).append(call.event)
        report(self._sink, outcome)
        log_stopped(self._sink, parked, [] if self._judge.is_outage else waiting)
        observe_ages(self._sink, outcome.applied, time.time())

    def _follow_outage(self, conn: Connection) -> None:
        judge = self._judge
        if judge.is_outage and not self._leased() and not self._queue.has_anything_to_call(conn):
            judge.forget_failures()  # another process made the calls, or an operator discarded them
        if not judge.is_outage:
            self._outage.over()
        elif (call := judge.last_waiting) and call.failure:
            judge.last_waiting = None
            self._outage.failed(Unavailable(call.failure.description), **names_of(call.event))

    def job_started(self) -> float | None:
        return self._threads.stuck_since()

    def recover(self) -> None:
        self._link.close()

    def close(self) -> None:
        """Waits for the calls that are under way and records them, so that a stop repeats none."""
        deadline = time.monotonic() + self._grace - _TIME_TO_EXIT
        while self._leased() and time.monotonic() < deadline:
            try:
                if self._unstarted:
                    self._queue.give_back(self._link.open(), self._unstarted)
                    self._unstarted = []
                self._cycle(claims=False)
            except (psycopg.Error, Unavailable) as error:
                log.debug("calls_not_recorded", sink=self._sink, error=describe(error))
                self._link.close()
            if self._leased():
                self.wake.wait(_POLL)
        if unfinished := len(self._leased()):
            log.warning("calls_unfinished", sink=self._sink, calls=unfinished)
        self._link.close()
