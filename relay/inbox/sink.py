"""The sink's loop: fetch records while the writer applies the batch before them."""

import math
import time
from collections.abc import Callable, Collection
from concurrent import futures
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import structlog

from relay.config import Settings
from relay.errors import KafkaUnavailable
from relay.inbox.apply.applier import Outcome
from relay.inbox.apply.blame import names_of
from relay.inbox.apply.report import observe_ages
from relay.inbox.apply.transactions import Batch, OffsetsMoved, Undecided
from relay.inbox.apply.writer import TopicReplaced, Writer, Written
from relay.inbox.consumer.member import Member, Reading
from relay.inbox.consumer.offsets import Position
from relay.inbox.consumer.records import Received
from relay.inbox.handlers.code import Handler
from relay.kafka.clients import half_poll_interval
from relay.kafka.cluster import Cluster, Partition
from relay.runtime.loop import Outage

log = structlog.get_logger()

_POLL = 0.1
_HEAD_START = 0.25
_COMMIT_INTERVAL = 0.5
_UPKEEP_INTERVAL = 1.0
_FULL_BEFORE_PAUSE = 1.0
_REVOKE_PATIENCE = 5.0
_TURN = 0.5
# While events wait, retries that apply nothing get a fifth of the time.
_PAUSE_PER_FAILED_RETRY = 4


@dataclass
class _Job:
    future: futures.Future[Any]
    finish: Callable[[Any], None]
    batch: Batch | None = None
    surplus: float = 0.0  # how far the batch is over one batch's limits, in batches; that much will come back
    asked: Collection[Reading] = ()
    started: float = field(default_factory=time.monotonic)


class Sink:
    def __init__(
        self, settings: Settings, sink: str, worker: int, handler: Handler | None, cluster: Cluster
    ) -> None:
        self.name = f"sink-{sink}" if worker == 1 else f"sink-{sink}-{worker}"
        self.member: Member | None = None
        self.stalled = False
        self._settings, self._sink, self._worker = settings, sink, worker
        self._own = settings.sinks[sink]
        batch_time = min(self._own.batch_time, half_poll_interval(settings))
        self._writer = Writer(settings, sink, handler, cluster, batch_time)
        self._thread = futures.ThreadPoolExecutor(1, thread_name_prefix=self.name)
        self._outage = Outage(f"{self.name}-writer")
        self._job: _Job | None = None
        self._next_job = self._next_upkeep = self._next_commit = self._had_room = 0.0
        self._wrote_since_upkeep = False
        self._unobserved: list[Written] = []

    def step(self) -> float:
        member = self.member or self._join()
        if self.stalled:
            raise KafkaUnavailable("Kafka: the consumer makes no progress, and is built again")
        self._replace_hung_thread()
        self._finish_job(member)
        if not member.buffer:
            self._observe()
        fetched = self._fetch(member)
        if self._job is None and time.monotonic() >= self._next_job:
            self._start_job(member)
        elif self._job and not fetched:
            if self._job.batch and not self._job.surplus:
                self._writer.expect(member.buffer)
            futures.wait([self._job.future], _POLL)
        self._observe()
        if time.monotonic() >= self._next_commit:
            self._next_commit = time.monotonic() + _COMMIT_INTERVAL
            member.commit()
        return 0

    def _observe(self) -> None:
        """On a backlog, after the next batch is on its way: the database would idle while events are aged and freed."""
        while self._unobserved:
            written = self._unobserved.pop()
            observe_ages(self._sink, written.applied, written.committed_at)

    def oldest_event(self) -> Received | None:
        """For another thread."""
        job, member = self._job, self.member
        waiting = job.batch.events if job and job.batch else []
        return next(iter(waiting[:1] or (member.buffer[:1] if member else [])), None)

    def job_started(self) -> float | None:
        """For another thread."""
        job = self._job
        return max(job.started, self._writer.last_progress()) if job else None

    def _join(self) -> Member:
        # Bad configuration shows before the group is disturbed.
        self._thread.submit(self._writer.connect).result()
        self.member = Member(
            self._settings, self._sink, self._worker, self._writer.reader, self._before_revoke
        )
        self._had_room = time.monotonic()
        return self.member

    def _fetch(self, member: Member) -> bool:
        """Polls at least once a second, so the sink stays in its group however long the writer takes."""
        now, fill = time.monotonic(), self._fill(member) + (self._job.surplus if self._job else 0)
        if fill < 1:
            self._had_room = now
        if member.paused and fill < 0.5:
            member.set_paused(False)
        elif not member.paused and now - self._had_room > _FULL_BEFORE_PAUSE:
            member.set_paused(True)
        busy = self._job is not None or (now >= self._next_job and self._has_work(member))
        if fill >= 1 and not member.paused:
            time.sleep(0 if busy else _POLL)
            return False
        return member.fetch(0 if busy else _POLL, self._own.batch_size - len(member.buffer))

    def _fill(self, member: Member) -> float:
        return max(len(member.buffer) / self._own.batch_size, member.buffer_bytes / self._own.batch_bytes)

    def _has_work(self, member: Member) -> bool:
        return bool(self._next_upkeep == 0 or _to_position(member) or _moved(member))

    def _start_job(self, member: Member) -> None:
        submit, writer = self._thread.submit, self._writer
        moved = _moved(member)
        if waiting := _to_position(member):
            doubted = [partition for partition, reading in waiting.items() if reading.doubted]
            future = submit(writer.position, list(waiting), doubted)
            self._job = _Job(future, partial(self._positioned, member, waiting), asked=waiting.values())
        elif time.monotonic() >= self._next_upkeep and (self._wrote_since_upkeep or not moved):
            positions = {p: reading.position for p, reading in member.readings.items() if reading.position}
            self._wrote_since_upkeep = False
            self._job = _Job(submit(writer.look_after, positions), partial(self._looked_after, member))
        elif moved:
            batch = Batch(member.buffer, moved, {p: member.readings[p].fetched for p in moved})
            surplus = max(self._fill(member) - 1, 0)
            if self._fill(member) >= 1:
                batch.unfetched = {p: r.fetched for p, r in member.readings.items() if r.position}
            member.buffer, member.buffer_bytes = [], 0
            finish = partial(self._written, member, batch)
            writer.sent.clear()
            self._job = _Job(submit(writer.write, batch), finish, batch, surplus)
            self._job.future.add_done_callback(lambda _: writer.sent.set())
            # Reading the next batch now would take the interpreter from the writer, and idle the database.
            writer.sent.wait(_HEAD_START)

    def _replace_hung_thread(self) -> None:
        """The job fails, and its events come again on a new thread."""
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
            member.unposition(member.readings)
        except TopicReplaced as topic:
            raise KafkaUnavailable(f"topic {topic} was deleted") from None
        except Exception as error:
            # The same batch is tried again. If its commit did happen, the offsets will say so.
            if job.batch:
                member.put_back(_still_ours(member, job.batch, job.batch.events))
            self._thread.submit(self._writer.close)
            self._wrote_since_upkeep |= bool(job.batch)  # the holds' retries may still succeed
            if isinstance(error, Undecided):
                pause = self._outage.failed(error.cause, **names_of(error.suspect))
            else:
                pause = self._outage.failed(error)
            self._next_job = time.monotonic() + pause
            if not (job.batch or job.asked) and _moved(member):  # a retry that hung, or lost the connection
                self._next_upkeep = self._next_job + _PAUSE_PER_FAILED_RETRY * (
                    time.monotonic() - job.started
                )
            for reading in job.asked:  # the partitions that have their offsets get a turn first
                reading.position_after = self._next_job + _TURN
        else:
            job.finish(result)
            if job.batch or not (_moved(member) or _unpositioned(member)):
                self._outage.over()

    @staticmethod
    def _positioned(
        member: Member, asked: dict[Partition, Reading], positions: dict[Partition, Position]
    ) -> None:
        for partition, reading in asked.items():
            if member.readings.get(partition) is reading:
                member.start_at(partition, positions[partition])
        member.commit()  # at once, so that an operator's reset is honoured only once

    def _looked_after(self, member: Member, retried: Outcome | None) -> None:
        if retried is None:
            self._next_upkeep = time.monotonic() + _UPKEEP_INTERVAL
        elif _moved(member) and not retried.applied:
            self._next_upkeep = time.monotonic() + _PAUSE_PER_FAILED_RETRY * retried.seconds
        else:
            self._next_upkeep = 0  # more may be due

    def _written(self, member: Member, batch: Batch, written: Written) -> None:
        member.put_back(_still_ours(member, batch, written.left))
        for partition in _unchanged(member, batch):
            member.readings[partition].position = batch.starts[partition]._replace(
                offset=written.offsets[partition]
            )
        self._wrote_since_upkeep = True
        self._unobserved.append(written)

    def _before_revoke(self) -> None:
        """If the batch does not end in time, its lock on the offsets keeps the next owner safe."""
        if self.member and self._job and self._job.batch:
            self._end_job(min(_REVOKE_PATIENCE, half_poll_interval(self._settings)))
            self._finish_job(self.member)

    def _end_job(self, patience: float | None) -> None:
        if self._job:
            self._writer.hurry.set()
            deadline = time.monotonic() + (math.inf if patience is None else patience)
            while not futures.wait([self._job.future], _POLL).done and time.monotonic() < deadline:
                self._replace_hung_thread()
            self._writer.hurry.clear()

    def recover(self) -> None:
        self._end_job(None)
        member, self.member, self._job, self.stalled = self.member, None, None, False
        if member:
            member.leave(commit=False)
        self._thread.submit(self._writer.close)

    def close(self) -> None:
        self._writer.hurry.set()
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


def _to_position(member: Member) -> dict[Partition, Reading]:
    now = time.monotonic()
    return {p: r for p, r in member.readings.items() if r.position is None and r.position_after <= now}


def _unpositioned(member: Member) -> bool:
    return any(reading.position is None and not reading.gap for reading in member.readings.values())


def _moved(member: Member) -> dict[Partition, Position]:
    return {p: r.position for p, r in member.readings.items() if r.position and r.fetched > r.position.offset}


def _unchanged(member: Member, batch: Batch) -> set[Partition]:
    """The batch's partitions that were not revoked or put in doubt while it was being written."""
    return {
        p
        for p, start in batch.starts.items()
        if p in member.readings and member.readings[p].position is start
    }


def _still_ours(member: Member, batch: Batch, events: list[Received]) -> list[Received]:
    ours = _unchanged(member, batch)
    return [event for event in events if (event.topic, event.partition) in ours]
