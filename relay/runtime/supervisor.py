"""Runs each loop on a thread, keeps it going through outages, and stops it all within the grace period."""

import signal
import sys
import threading
import time
from collections.abc import Callable
from threading import Event

import structlog

from relay.config import Settings
from relay.errors import EXIT_ATTENTION, EXIT_FAILURE, RelayError
from relay.errors.text import describe
from relay.kafka.clients import half_poll_interval
from relay.kafka.cluster import Cluster
from relay.runtime import http, metrics
from relay.runtime.garbage import pace_collector
from relay.runtime.loop import Delegating, Loop, Outage, Service
from relay.runtime.probes import probes
from relay.runtime.systemd import Notifier

log = structlog.get_logger()

_TICK = 0.2
_SHORTEST_STALL = 90.0
_EXIT_TIME = 5.0


class _Runner(threading.Thread):
    """The thread that repeats one loop's step, and backs off when it fails."""

    def __init__(self, loop: Loop, stopping: Event, on_fatal: Callable[[BaseException], None]) -> None:
        super().__init__(name=loop.name, daemon=True)
        self._last_step = time.monotonic()
        self._job_started = loop.job_started if isinstance(loop, Delegating) else lambda: None
        self._loop, self.stopping, self._on_fatal = loop, stopping, on_fatal
        self._outage = Outage(loop.name)
        metrics.LAST_CYCLE.labels(loop.name).set_function(
            lambda: time.time() - time.monotonic() + self.last_cycle
        )

    @property
    def last_cycle(self) -> float:
        return min(self._last_step, self._job_started() or self._last_step)

    def run(self) -> None:
        try:
            try:
                while not self.stopping.is_set():
                    pause = self._cycle()
                    self._last_step = time.monotonic()
                    if pause:
                        self.stopping.wait(pause)
            finally:
                self._loop.close()
        except BaseException as error:
            self._on_fatal(error)

    def _cycle(self) -> float:
        try:
            pause = self._loop.step()
        except Exception as error:
            pause = self._outage.failed(error)
            self._loop.recover()
        else:
            self._outage.over()
        return pause


class _Drain:
    """A loop that detects when no service has work left that it can do."""

    def __init__(self, name: str, services: list[Service]) -> None:
        self.name, self._services = name, services
        self.leftovers: list[str] | None = None

    def step(self) -> float:
        # One service's last events can give another more work, so all must be idle in two passes.
        found: list[str] = []
        for service in self._services * (2 if len(self._services) > 1 else 1):
            leftovers = service.leftovers()
            if leftovers is None:
                return 0.1
            found += leftovers
        self.leftovers = list(dict.fromkeys(found))
        return 1.0

    def recover(self) -> None:
        pass

    close = recover


class Supervisor:
    """Runs a daemon's services until a signal, a fatal error or the end of a drain."""

    def __init__(self, settings: Settings, cluster: Cluster, services: list[Service]) -> None:
        self._settings, self._services = settings, services
        self._probes = probes(settings, cluster)
        self._finished = Event()
        self._notifier = Notifier()
        self._signals: list[int] = []
        self._fatal: list[BaseException] = []
        self._workers = [
            self._runner(loop, service.stopping) for service in services for loop in service.loops
        ]
        # Longer than any one step may block.
        waits = (
            settings.database.timeout,
            settings.outbox.produce_timeout,
            *(s.handler_timeout for s in settings.sinks.values()),
            *(min(s.batch_time, half_poll_interval(settings)) for s in settings.sinks.values()),
        )
        self._stall = max(_SHORTEST_STALL, 3 * max(waits))

    def run(self, *, drain: bool = False, timeout: float | None = None) -> int:
        """Returns the exit code, or raises what ended a loop. Threads that are stuck may outlive it."""
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda received, _frame: self._signals.append(received))
        metrics.start_process()
        http.serve(self._settings, health=self._stalled_loops, readiness=self._silent_servers)
        pace_collector()
        # A thread whose I/O has finished waits at most this long for the GIL.
        sys.setswitchinterval(0.001)
        watch = _Drain("drain", self._services)
        if drain:
            self._workers.append(self._runner(watch, Event()))
        for runner in self._workers:
            runner.start()
        for probe in self._probes:
            self._runner(probe, self._finished).start()
        # Ready although a server may be down: waiting for it is this service's job.
        self._notifier.send("READY=1")
        log.info("started")

        finished = self._wait(lambda: bool(self._signals) or watch.leftovers is not None, timeout)
        stopped = self._stop()
        if self._fatal:
            error = self._fatal[0]
            if not isinstance(error, RelayError):
                log.error("crashed", exc_info=error)
            raise error if isinstance(error, RelayError) else RelayError(describe(error))
        if not finished:
            raise RelayError(f"Not drained after {timeout:g} s.", fix="`relay status` shows what is behind.")
        for leftover in watch.leftovers or ():
            log.warning("needs_attention", what=leftover, fix="see `relay status` and `relay parked list`")
        if not stopped or (drain and watch.leftovers is None):
            return EXIT_FAILURE
        return EXIT_ATTENTION if watch.leftovers else 0

    def _runner(self, loop: Loop, stopping: Event) -> _Runner:
        return _Runner(loop, stopping, self._fatal.append)

    def _wait(self, done: Callable[[], bool], timeout: float | None) -> bool:
        deadline = None if timeout is None else time.monotonic() + timeout
        while not (done() or self._fatal):
            if deadline is not None and time.monotonic() >= deadline:
                return False
            if not self._stalled_loops():
                self._notifier.alive()
            time.sleep(_TICK)
        return True

    def _stop(self) -> bool:
        lingering = [service for service in self._services if service.linger and self._signals]
        linger = max((service.linger for service in lingering), default=0)
        self._notifier.stopping(linger + self._settings.daemon.grace + _EXIT_TIME)
        kept = [service.stopping for service in lingering]
        others = [runner for runner in self._workers if runner.stopping not in kept]
        for runner in others:
            runner.stopping.set()
        log.info("stopping", signal=signal.Signals(self._signals[0]).name if self._signals else None)
        if lingering:
            self._drain_on_stop(lingering, others, time.monotonic() + linger)
        for service in self._services:
            service.stopping.set()
        self._finished.set()
        deadline = time.monotonic() + self._settings.daemon.grace
        while running := [runner for runner in self._workers if runner.is_alive()]:
            if len(self._signals) > 1 or time.monotonic() >= deadline:
                log.warning("stopped_at_once", unfinished=[runner.name for runner in running])
                return False
            running[0].join(_TICK)
        log.info("stopped")
        return True

    def _drain_on_stop(self, services: list[Service], others: list[_Runner], deadline: float) -> None:
        def wait(done: Callable[[], bool]) -> None:
            self._wait(lambda: len(self._signals) > 1 or done(), deadline - time.monotonic())

        # A sink's last batch can emit events, so the watch begins when the others have ended.
        wait(lambda: not any(runner.is_alive() for runner in others))
        watch = _Drain("drain-on-stop", services)
        self._runner(watch, self._finished).start()
        wait(lambda: watch.leftovers is not None)
        complete = watch.leftovers == []
        (log.info if complete else log.warning)("drained_on_stop", complete=complete)

    def _stalled_loops(self) -> list[str]:
        now = time.monotonic()
        stalled = [r for r in self._workers if r.is_alive() and now - r.last_cycle > self._stall]
        return [
            f"{runner.name} has not finished a step for {now - runner.last_cycle:.0f} s" for runner in stalled
        ]

    def _silent_servers(self) -> list[str]:
        return [f"{probe.dependency} does not answer" for probe in self._probes if not probe.up]
