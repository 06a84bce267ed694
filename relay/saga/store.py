"""Reads sagas, and writes their transitions."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from typing import Any, NamedTuple

from relay.config import DatabaseSettings
from relay.postgres.connection import Connection
from relay.postgres.jsonb import dump_json
from relay.postgres.migrations import schema_of
from relay.postgres.queries import Queries, fragment
from relay.saga.definition import Saga, from_stored
from relay.saga.machine import FINISHED, State, Transition


@dataclass(frozen=True)
class Instance:
    """One saga's row, as it was when read."""

    saga_id: str
    saga: Saga
    version: int
    read_at: datetime  # by the server's clock, which all replicas share
    started_at: datetime
    finished_at: datetime | None
    state: State

    @property
    def key(self) -> dict[str, str]:
        return {"saga": self.saga.name, "saga_id": self.saga_id}


class OpenCount(NamedTuple):
    """The unfinished sagas of one name. `transitions` is the sum of their versions, which shows progress."""

    saga: str
    moving: int
    stuck: int
    transitions: int


class SagaStore:
    """The queries on the saga tables."""

    def __init__(self, settings: DatabaseSettings) -> None:
        self.queries = Queries(
            "saga/saga", schema=schema_of(settings), columns=fragment("saga/saga", "columns")
        )

    def find(self, conn: Connection, saga_id: str, saga: str | None) -> list[Instance]:
        """The sagas with this id: of one name, or of any if `saga` is None."""
        return self._read(conn, "by_id", saga_id=saga_id, saga=saga)

    def newest(
        self, conn: Connection, saga: str | None, statuses: Sequence[str], limit: int | None
    ) -> list[Instance]:
        """The newest sagas with these statuses, stuck ones first."""
        finished = any(status in FINISHED for status in statuses)
        return self._read(conn, "list", saga=saga, statuses=list(statuses), finished=finished, limit=limit)

    def any_due(self, conn: Connection, *, postponed: bool = False) -> bool:
        return bool(conn.value(self.queries["any_due"], postponed=postponed))

    def claim_due(
        self, conn: Connection, *, postponed: bool = False, by: datetime | None = None
    ) -> Instance | None:
        """Locks the saga that has been due longest, among the postponed ones or among the others."""
        return next(iter(self._read(conn, "claim_due", postponed=postponed, by=by)), None)

    def postpone(self, conn: Connection, read: Instance, error: str) -> None:
        """Marks a saga as postponed until its next transition. Does nothing if it has changed, or is locked."""
        conn.run(self.queries["postpone"], **read.key, version=read.version, error=error)

    def open_counts(self, conn: Connection) -> list[OpenCount]:
        return [OpenCount(*row) for row in conn.run(self.queries["open_counts"])]

    def save(
        self, conn: Connection, read: Instance, transition: Transition, reply: str | None = None
    ) -> bool:
        """Writes a transition, and adds the `data` of the JSON `reply`. Returns False if the saga has changed."""
        saved = conn.value(
            self.queries["save"],
            **read.key,
            **asdict(transition.state),
            version=read.version,
            finished=transition.state.status in FINISHED,
            notes=dump_json(transition.notes),
            reply=reply,
        )
        return bool(saved)

    def _read(self, conn: Connection, query: str, **values: object) -> list[Instance]:
        return [_instance(*row) for row in conn.run(self.queries[query], **values)]


def _instance(
    saga_id: str,
    definition: str,
    version: int,
    read_at: datetime,
    started_at: datetime,
    finished_at: datetime | None,
    *state: Any,
) -> Instance:
    # Python adds a timeout to a zoned time by the wall clock, which is wrong when the clocks change.
    now = read_at.astimezone(UTC)
    return Instance(saga_id, from_stored(definition), version, now, started_at, finished_at, State(*state))
