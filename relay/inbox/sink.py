"""The sink's step: poll, apply, commit."""

import math
import time
from collections.abc import Callable, Mapping
from concurrent import futures
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import structlog

from relay.config import Settings
from relay.errors import KafkaUnavailable
from relay.inbox.apply.blame import names_of
from relay.inbox.apply.outcome import BatchOutcome
from relay.inbox.apply.report import observe_ages
from relay.inbox.apply.transactions import OffsetsMoved, Undecided
from relay.inbox.apply.writer import TopicReplaced, TopicsGone, Writer
from relay.inbox.batch import FetchedBatch, Written
from relay.inbox.consumer.member import Assignment, Member
from relay.inbox.consumer.records import Received
from relay.inbox.handlers.base import Handler
from relay.kafka.clients import half_poll_interval
from relay.kafka.cluster import Cluster, Partition, TopicInfo
from relay.runtime.loop import Outage

log = structlog.get_logger()

_POLL = 0.1
_COMMIT_INTERVAL = 0.5
_RETRY_INTERVAL = 1.0
_REVOKE_TIMEOUT = 5.0
# After positioning fails, the partitions that have their offsets get this long before it is tried again.
_POSITIONING_DELAY = 0.5
# While events wait, retries that apply nothing get a fifth of the time.
_PAUSE_PER_FAILED_RETRY = 4


@dataclass
class _Job:
    """What the writer's thread is doing: positioning partitions, writing a batch or retrying holds."""

    future: futures.Future[Any]
    finish: Callable[[Any], None]  # given the result, on the polling thread
    batch: FetchedBatch | None = None
    positioning: Mapping[Partition, Assignment] = field(default_factory=dict)
    started: float = field(default_factory=time.monotonic)


class Sink:
    """One worker's loop. It polls Kafka on its own thread, while a second thread runs the writer's jobs."""

    def __init__(
        self,
        settings: Settings,
        sink: str,
        worker: int,
        handler: Handler | None,
        cluster: Cluster,
        on_commit: Callable[[], None],
        topics_at_start: dict[str, TopicInfo] | None = None,
    ) -> None:
        self._on_commit, self._topics_at_start = on_commit, topics_at_start
        self.name = f"sink-{sink}" if worker == 1 else f"sink-{sink}-{worker}"
        self.member: Member | None = None
        self.stalled = False
        self.topics: list[str] | None = None  # what its patterns stand for, set from another thread
        self._settings, self._sink, self._worker = settings, sink, worker
        batch_time = min(settings.sinks[sink].batch_time, half_poll_interval(settings))
        self._writer = Writer(settings, sink, handler, cluster, batch_time)
        self._thread = futures.ThreadPoolExecutor(1, thread_name_prefix=self.name)
        self._outage = Outage(f"{self.name}-writer")
        self._job: _Job | None = None
        self._next_job = self._next_retry = self._next_commit = 0.0
        self._wrote_since_retry = False
        self._unobserved: list[Written] = []

    def step(self) -> float:
        """Polls Kafka, applies a batch on the writer's thread, and commits the stored offsets to the group."""
        is_joining = self.member is None
        member = self.member or self._join()
        if self.stalled:
            raise KafkaUnavailable("Kafka: the consumer makes no progress, and is built again")
        if self.topics is not None:
            member.subscribe(self.topics)
        if is_joining:
            member.await_admission()
        self._replace_hung_thread()
        self._finish_job(member)
        fetched = self._poll(member)
        self._apply(member, fetched)
        self._commit(member)
        return 0

    def _poll(self, member: Member) -> bool:
        """Returns whether records came. It waits for them only if there is nothing else to do."""
        if not member.buffer:
            self._observe()
        job = self._job
        busy = job is not None or (time.monotonic() >= self._next_job and self._has_work(member))
        return member.poll(0 if busy else _POLL, job.batch.surplus if job and job.batch else 0)

    def _apply(self, member: Member, fetched: bool) -> None:
        """Gives the writer its next job. If it still has one and Kafka had nothing, waits for it briefly."""
        if self._job is None and time.monotonic() >= self._next_job:
            self._start_job(member)
        elif self._job and not fetched:
            if self._job.batch and not self._job.batch.surplus:
                self._writer.overlap.prepack(member.buffer)
            futures.wait([self._job.future], _POLL)
        self._observe()

    def _commit(self, member: Member) -> None:
        if time.monotonic() >= self._next_commit:
            self._next_commit = time.monotonic() + _COMMIT_INTERVAL
            member.commit()

    def _observe(self) -> None:
        """Records committed events' ages. On a backlog it runs after the next batch is sent, so the database stays
        busy.
        """
        while self._unobserved:
            written = self._unobserved.pop()
            observe_ages(self._sink, written.applied, written.committed_at)

    def oldest_event(self) -> Received | None:
        """The first event that is fetched and not yet committed. Any thread may call it."""
        job, member = self._job, self.member
        waiting = job.batch.events if job and job.batch else []
        return next(iter(waiting[:1] or (member.buffer[:1] if member else [])), None)

    def job_started(self) -> float | None:
        """When the writer's job began or last made progress, or None if it has none. Any thread may call it."""
        job = self._job
        return max(job.started, self._writer.last_progress()) if job else None

    def _join(self) -> Member:
        # The database is checked first, so that bad settings cause no rebalance.
        self._thread.submit(self._writer.before_joining, self._topics_at_start).result()
        self.member = Member(
            self._settings, self._sink, self._worker, self._writer.reader, self._before_revoke
        )
        return self.member

    def _has_work(self, member: Member) -> bool:
        return bool(self._next_retry == 0 or member.due_for_position() or member.unwritten())

    def _start_job(self, member: Member) -> None:
        """Positioning comes first. Batches and retries take turns while both have work."""
        submit, writer = self._thread.submit, self._writer
        unwritten = member.unwritten()
        if due := member.due_for_position():
            out_of_range = [partition for partition, assignment in due.items() if assignment.out_of_range]
            future = submit(writer.position, list(due), out_of_range)
            self._job = _Job(future, partial(member.start, due), positioning=due)
        elif time.monotonic() >= self._next_retry and (self._wrote_since_retry or not unwritten):
            self._wrote_since_retry = False
            self._job = _Job(submit(writer.retry_holds, member.positions()), partial(self._retried, member))
        elif unwritten:
            batch = member.take_batch()
            writer.overlap.before_write()
            self._job = _Job(submit(writer.write, batch), partial(self._written, member, batch), batch)
            writer.overlap.give_head_start(self._job.future)

    def _replace_hung_thread(self) -> None:
        """If the handler has hung, fails its job and starts a new writer thread, which gets the events again."""
        if self._job and (error := self._writer.interrupt_hung_handler()):
            self._thread.shutdown(wait=False)
            self._thread = futures.ThreadPoolExecutor(1, thread_name_prefix=self.name)
            self._job.future = futures.Future()
            self._job.future.set_exception(error)

    def _finish_job(self, member: Member) -> None:
        if self._job is None or not self._job.future.done():
            return
        job, self._job = self._job, None
        try:
            result = job.future.result()
        except OffsetsMoved:
            log.info("offsets_moved", sink=self._sink)
            member.unposition(member.assignments)
        except TopicReplaced as topic:
            raise KafkaUnavailable(f"topic {topic} was deleted") from None
        except TopicsGone as gone:
            if job.batch:
                member.batch_failed(job.batch)
            member.unposition(p for p in member.assignments if p[0] in gone.topics)
        except Exception as error:
            self._job_failed(member, job, error)
        else:
            job.finish(result)
            if job.batch or not (member.unwritten() or member.awaits_position()):
                self._outage.over()

    def _job_failed(self, member: Member, job: _Job, error: Exception) -> None:
        """Backs off and reconnects. A batch is tried again: if its commit did happen, the stored offsets show it."""
        if job.batch:
            member.batch_failed(job.batch)
            self._wrote_since_retry = True  # the holds' retries may still succeed
        self._thread.submit(self._writer.close)
        if isinstance(error, Undecided):
            pause = self._outage.failed(error.cause, **names_of(error.suspect))
        else:
            pause = self._outage.failed(error)
        self._next_job = time.monotonic() + pause
        if job.positioning:
            member.defer_positioning(job.positioning, self._next_job + _POSITIONING_DELAY)
        elif not job.batch and member.unwritten():  # a retry that hung, or lost the connection
            self._next_retry = self._next_job + _PAUSE_PER_FAILED_RETRY * (time.monotonic() - job.started)

    def _retried(self, member: Member, retried: BatchOutcome | None) -> None:
        """Schedules the next round of retries."""
        if retried is None:
            self._next_retry = time.monotonic() + _RETRY_INTERVAL
        elif member.unwritten() and not retried.applied:
            self._next_retry = time.monotonic() + _PAUSE_PER_FAILED_RETRY * retried.seconds
        else:
            self._next_retry = 0  # more may be due

    def _written(self, member: Member, batch: FetchedBatch, written: Written) -> None:
        self._on_commit()
        member.batch_written(batch, written)
        self._wrote_since_retry = True
        self._unobserved.append(written)

    def _before_revoke(self) -> None:
        """Waits briefly for the current batch. If it runs on, its lock on the offsets makes the next owner wait."""
        if self.member and self._job and self._job.batch:
            self._end_job(min(_REVOKE_TIMEOUT, half_poll_interval(self._settings)))
            self._finish_job(self.member)

    def _end_job(self, timeout: float | None) -> None:
        if self._job:
            self._writer.end_early.set()
            deadline = time.monotonic() + (math.inf if timeout is None else timeout)
            while not futures.wait([self._job.future], _POLL).done and time.monotonic() < deadline:
                self._replace_hung_thread()
            self._writer.end_early.clear()

    def recover(self) -> None:
        self._end_job(None)
        member, self.member, self._job, self.stalled = self.member, None, None, False
        if member:
            member.leave(commit=False)
        self._thread.submit(self._writer.close)

    def close(self) -> None:
        self._writer.end_early.set()
        log.info("fetching_stopped", sink=self._sink)
        self._end_job(self._settings.daemon.grace / 2)
        if self._job and not self._job.future.done():
            self._writer.abandon()
            log.warning("batch_rolled_back", sink=self._sink)
        elif self._job and self._job.batch and self._job.future.exception():
            log.warning("batch_rolled_back", sink=self._sink)
        else:
            if self._job and self._job.batch:
                self._job.finish(self._job.future.result())
            log.info("batch_finished", sink=self._sink)
            self._writer.close()
        if self.member:
            self.member.leave(commit=True)
