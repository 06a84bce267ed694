"""Finds an event that crashes the process, which leaves no failure to judge.

Each batch is written to a journal before a Python handler gets it, but only for a short while after partitions were
assigned: a crash leads to an assignment, and the same event then comes again. A batch that was never finished is
tried in small groups, and such a group one event at a time. An event is parked once it has crashed two processes
alone, one of them just after a witness succeeded.
"""

import time
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

import structlog
from psycopg import sql

from relay.config import Settings
from relay.errors import Unavailable
from relay.inbox.apply.blame import PROCESS_DIED, AttemptFailure, Blame, Verdict, names_of
from relay.inbox.consumer.records import Received
from relay.postgres.arrays import integers, texts
from relay.postgres.connection import Connection
from relay.postgres.migrations import schema_of
from relay.postgres.queries import Queries

log = structlog.get_logger()

_WATCH_TIME = 30.0
_DEATHS_TO_PARK = 2
# Most deaths are kills, which no event caused. A transaction for each event of a large batch would take minutes.
_GROUP_SIZE = 64


class _UnfinishedCall(NamedTuple):
    """A call that never returned."""

    id: int
    event_ids: set[str]  # less those that are done since
    is_small: bool
    witnessed: bool
    began: float  # on the monotonic clock


class CallJournal:
    """One worker's journal of handler calls. For each batch: `begin`, `finish` in its transaction, then `committed`."""

    def __init__(self, settings: Settings, sink: str, blame: Blame) -> None:
        self._queries = Queries("inbox/calls", schema=schema_of(settings.database), sink=sql.Literal(sink))
        self._blame, self._sink, self._batch_size = blame, sink, settings.sinks[sink].batch_size
        self._unfinished: list[_UnfinishedCall] = []
        self._own: list[int] = []  # this process's rows, including those of attempts that failed
        self._watched_events, self._watched_until = 0, 0.0
        self._deaths: dict[str, list[_UnfinishedCall]] = {}  # the unfinished calls with one event, by its id
        self._logged: set[int] = set()

    def load(self, conn: Connection) -> None:
        """Reads the calls that earlier processes left unfinished. Called after each assignment."""
        now = time.monotonic()
        self._watched_events, self._watched_until = self._batch_size, now + _WATCH_TIME
        self._unfinished = [
            _UnfinishedCall(id, set(event_ids), len(event_ids) <= _GROUP_SIZE, witnessed, now - age)
            for id, event_ids, witnessed, age in conn.run(self._queries["unfinished_calls"])
            if id not in self._own
        ]
        deaths = defaultdict(list)
        for call in self._unfinished:
            if len(call.event_ids) == 1:
                deaths[min(call.event_ids)].append(call)
        for event_id, calls in deaths.items():
            witnessed = any(call.witnessed for call in calls)
            if witnessed and len(calls) >= _DEATHS_TO_PARK:
                self._blame.verdicts[event_id] = Verdict(PROCESS_DIED)
            else:
                failure = AttemptFailure(
                    Unavailable("the last process died while the handler had this event")
                )
                self._blame.suspect_of_death(event_id, failure, calls[-1].began, has_turn=witnessed)
        self._deaths = deaths

    def limit(self, events: list[Received]) -> list[Received]:
        """The events that one transaction may take: a group of a large unfinished call's, or one of a small call's."""
        if not (events and self._unfinished):
            return events
        if in_doubt := bool(self._calls_with(events[0])):
            events = events[:_GROUP_SIZE]
        for place, event in enumerate(events):
            if any(call.is_small or not in_doubt for call in self._calls_with(event)):
                self._log_deaths(event)
                return events[: place or 1]
        return events

    def begin(self, conn: Connection, events: list[Received]) -> None:
        """Records that the handler is about to get these events. It runs outside any transaction, to outlive a
        crash.
        """
        if self._own:  # the process is alive, so those calls did return
            conn.run(self._queries["end_calls"], calls=integers(self._own))
            self._own = []
        earlier = self._calls_with(events[0]) if events else []
        watching = self._watched_events > 0 and time.monotonic() < self._watched_until
        if events and (earlier or watching):
            witnessed = bool(earlier) and self._blame.succeeded_since(earlier[-1].began)
            ids = texts([event.id for event in events])
            self._own = [conn.value(self._queries["begin_call"], ids=ids, witnessed=witnessed)]

    def keep_watching(self) -> None:
        """Keeps journalling while witnesses are tried, since one of them may crash the process too."""
        self._watched_events = max(self._watched_events, 1)
        self._watched_until = time.monotonic() + _WATCH_TIME

    def finish(self, conn: Connection, done: Collection[Received]) -> None:
        """Deletes the calls that have ended, in the batch's transaction. `done` are the events applied or set aside."""
        if ended := self._own + [call.id for call in self._explained_by(done)]:
            conn.run(self._queries["end_calls"], calls=integers(ended))

    def committed(self, done: Collection[Received]) -> None:
        explained = self._explained_by(done)
        self._unfinished = [call for call in self._unfinished if call not in explained]
        for call in self._unfinished:
            call.event_ids.difference_update(event.id for event in done)
        self._own, self._watched_events = [], self._watched_events - len(done)

    def _calls_with(self, event: Received) -> list[_UnfinishedCall]:
        return [call for call in self._unfinished if event.id in call.event_ids]

    def _explained_by(self, done: Collection[Received]) -> list[_UnfinishedCall]:
        """The unfinished calls whose events are all done now, or that include an event parked for a crash."""
        if not self._unfinished:
            return []
        ids, killers = {e.id for e in done}, {e.id for e in done if e.problem == PROCESS_DIED}
        return [call for call in self._unfinished if call.event_ids <= ids or call.event_ids & killers]

    def _log_deaths(self, event: Received) -> None:
        deaths = self._deaths.get(event.id)
        if deaths and deaths[-1].id not in self._logged:
            self._logged.add(deaths[-1].id)
            log.error("handler_crashed", sink=self._sink, **names_of(event), times=len(deaths))
