"""A sink's three kinds of transaction: a batch, a round of retries, and a witness's trial."""

import time
from collections.abc import Callable
from contextlib import suppress

import psycopg

from relay.config import Settings
from relay.errors import ConfigError, RegistryUnavailable, Unavailable
from relay.errors.text import describe
from relay.inbox.apply.applier import Applier, StartAgain
from relay.inbox.apply.blame import AttemptFailure, Blame
from relay.inbox.apply.calls import CallJournal
from relay.inbox.apply.collisions import ID_COLLISION
from relay.inbox.apply.holds import SinkHolds
from relay.inbox.apply.outcome import BatchOutcome
from relay.inbox.apply.report import log_stopped, report
from relay.inbox.apply.table import sink_queries
from relay.inbox.apply.witnesses import Witnesses
from relay.inbox.batch import FetchedBatch
from relay.inbox.consumer.offsets import SinkPosition
from relay.inbox.consumer.records import Received, RecordReader
from relay.inbox.consumer.sample import reads_json_in_bytes, require_some_json
from relay.inbox.handlers.base import Handler
from relay.inbox.handlers.python import PythonHandler
from relay.inbox.setup import open_inbox
from relay.kafka.cluster import Cluster, Partition, partition_columns
from relay.postgres.arrays import integers
from relay.postgres.connection import Connection, opening
from relay.runtime import metrics


class OffsetsMoved(Exception):
    """The stored offsets are not those expected: another member wrote, a commit was in doubt, or there was a
    restore.
    """


class Undecided(Exception):
    """An event fails and no other succeeds, so the failure counts as an outage for now."""

    def __init__(self, suspect: Received, failure: AttemptFailure) -> None:
        self.suspect, self.cause = suspect, failure.cause


class _RollBack(Exception):
    """Ends a witness's trial, of which nothing is kept."""


class Transactions:
    """Runs one worker's transactions. It outlives its connections: call `prepare` first on each."""

    def __init__(self, settings: Settings, sink: str, handler: Handler | None, cluster: Cluster) -> None:
        self._settings, self._name, self._handler = settings, sink, handler
        self._sink = own = settings.sinks[sink]
        self._begin = opening(own.handler_timeout, lock=min(own.handler_timeout / 2, 5))
        self.reader, self._blame = RecordReader(own, settings.registry), Blame()
        self._journal = CallJournal(settings, sink, self._blame)
        self._witnesses = Witnesses(settings, cluster, self.reader, self._blame)
        self._begun_retries: list[bytes] = []
        self._cluster, self._setting_that_needs_json = cluster, reads_json_in_bytes(settings, sink)
        self.abandoned = False  # set from another thread: the current batch must not commit

    def prepare(self, conn: Connection) -> None:
        """Builds the queries and checks the handler. Raises ConfigError if the sink cannot work on this database."""
        self._queries = sink_queries(self._settings, self._name, open_inbox(conn, self._settings))
        self.applier = Applier(self._sink, self._queries, self.reader, self._handler, self._blame)
        self._holds = SinkHolds(
            self._queries, self.reader, self._settings.retry, self._blame, for_calls=self._sink.calls_out
        )
        with conn.atomic(self._begin):
            try:
                self.applier.attempts.inbox.insert(conn, [])
                self._advance(conn, {})
            except psycopg.ProgrammingError as error:
                raise ConfigError(
                    f"Sink {self._name}: {describe(error)}.", see_doctor="`relay doctor` prints the fix."
                ) from None
            if self._handler:
                self._handler.check(conn)
            elif self._sink.model_fields_set <= {"topics"} and conn.value(self._queries["had_handler"]):
                raise ConfigError(
                    f"Sink {self._name} has run with a handler, which would never get the events stored now.",
                    fix="Start it with the settings that name the handler. To store its events from now on, "
                    f'set sinks.{self._name}.format = "{self._sink.format}".',
                )
        if self._setting_that_needs_json and not conn.value(self._queries["has_records"]):
            require_some_json(self._settings, self._name, self._setting_that_needs_json, self._cluster)
        self._setting_that_needs_json = None

    def look_for_crashes(self, conn: Connection) -> None:
        """Loads the call journal after an assignment. Only a Python handler can crash the process."""
        if isinstance(self._handler, PythonHandler):
            self._journal.load(conn)

    def write(
        self, conn: Connection, batch: FetchedBatch, most: int, out_of_time: Callable[[], bool]
    ) -> BatchOutcome:
        """Commits the start of the batch, at most `most` events. Raises Undecided if not even one can be."""
        events, began, examined = self._journal.limit(batch.events[:most]), time.monotonic(), set()
        while True:
            outcome = self._write_once(conn, batch, events, out_of_time)
            if outcome.count or not (suspect := outcome.suspect):
                return outcome
            if suspect in examined or not (
                self._find_witness(conn, suspect, batch) or self._blame.give_turn(suspect, began)
            ):
                self._journal.begin(conn, [])
                raise Undecided(suspect, self._blame.failure_of(suspect))
            examined.add(suspect)

    def _write_once(
        self, conn: Connection, batch: FetchedBatch, events: list[Received], out_of_time: Callable[[], bool]
    ) -> BatchOutcome:
        """One transaction: the dedup records, the effects, the events set aside and the offsets."""
        while True:
            self._journal.begin(conn, events if events and self._blame.may_try(events[0]) else [])
            with suppress(StartAgain), conn.atomic(self._begin):
                self._lock_offsets(conn, batch.starts)
                if self._sink.on_id_collision == "park":
                    self.applier.rename_collisions(conn, events)
                known, holds = self._holds.lock(conn, events)
                # A sink that calls out sets every event aside. Its dispatcher takes them from there.
                diverted = set(map(self.reader.hold_of, events) if self._sink.calls_out else holds)
                outcome = self.applier.apply(conn, events, known, diverted, out_of_time)
                if outcome.suspect and not outcome.count:
                    return outcome
                stopped = self._holds.set_aside(conn, outcome.aside, holds) if outcome.aside else []
                if self.abandoned:
                    raise Unavailable("the sink is stopping")
                committing, done = time.monotonic(), events[: outcome.count]
                self._journal.finish(conn, done)
                self._advance(conn, batch.offsets_after(outcome.count))
                break
        metrics.COMMIT_TIME.observe(self._name, [time.monotonic() - committing])
        metrics.ID_COLLISIONS.labels(self._name).inc(sum(e.problem == ID_COLLISION for e in outcome.aside))
        self._journal.committed(done)
        self._committed(outcome, done, stopped)
        return outcome

    def retry(self, conn: Connection, most: int, out_of_time: Callable[[], bool]) -> BatchOutcome | None:
        """Tries the holds that are due, at most `most` events. Returns None if none could be tried."""
        if self._sink.calls_out:
            return None
        if self._begun_retries:  # the last round failed without a crash
            self._holds.uncount_retries(conn, self._begun_retries)
            self._begun_retries = []
        due = self._begun_retries = self._holds.begin_retries(conn, most)
        if not due:
            return None
        while True:
            with suppress(StartAgain), conn.atomic(self._begin):
                retried = self._holds.retry(
                    conn, self.applier, due, most, self._sink.batch_bytes, out_of_time
                )
                break
        self._begun_retries = []
        self._committed(retried.outcome, retried.tried, retried.stopped)
        try:
            for schema in retried.schemas_needed:
                schema.fetch()
        except RegistryUnavailable:
            return retried.outcome if retried.tried else None
        return retried.outcome

    def _find_witness(self, conn: Connection, suspect: Received, batch: FetchedBatch) -> bool:
        """Whether another aggregate's event succeeds. It is rolled back, since its offset comes after the suspect's."""

        def only_new(events: list[Received]) -> list[Received]:
            wanted = list(filter(self.applier.is_wanted, events))
            with conn.atomic(self._begin):
                done = self.applier.attempts.inbox.seen(conn, wanted) | self._holds.ids_set_aside(
                    conn, wanted
                )
            return [event for event in wanted if event.id not in done]

        for candidate in self._witnesses.candidates(suspect, batch.events, batch.unfetched, only_new):
            if isinstance(self._handler, PythonHandler):
                self._journal.keep_watching()
            self._journal.begin(conn, [candidate])
            with suppress(_RollBack), conn.atomic(self._begin):
                known, holds = self._holds.lock(conn, [candidate])
                if not holds and candidate.id not in known and self.applier.try_as_witness(conn, candidate):
                    self._witnesses.proven = candidate
                raise _RollBack
            if self._witnesses.proven:
                return True
        return False

    def _committed(self, outcome: BatchOutcome, done: list[Received], stopped: list[Received]) -> None:
        waiting = {event for event in stopped if self._blame.must_wait(event)}
        report(self._name, outcome)
        log_stopped(self._name, [event for event in stopped if event not in waiting], list(waiting))
        self._blame.committed(done, outcome.applied)

    def _lock_offsets(self, conn: Connection, starts: dict[Partition, SinkPosition]) -> None:
        rows = conn.run(self._queries["lock_offsets"], **partition_columns(starts))
        if {row[:2]: row[2:] for row in rows} != {p: start[:2] for p, start in starts.items()}:
            raise OffsetsMoved

    def _advance(self, conn: Connection, offsets: dict[Partition, int]) -> None:
        columns = partition_columns(offsets)
        conn.run(self._queries["advance_offsets"], **columns, offsets=integers(offsets.values()))
