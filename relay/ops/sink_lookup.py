"""Looks events up in a sink's inbox and holds."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from relay.ops.database import RelayDatabase
from relay.postgres.arrays import texts
from relay.postgres.queries import Queries, compose


class SinkEntry(NamedTuple):
    """A sink's record of one event."""

    state: str  # applied, stored, queued for its call, held (which includes parked) or discarded
    at: datetime | None
    aggregate_id: str | None
    event_type: str | None
    topic: str | None
    partition: int | None
    offset: int | None
    arrival: int | None  # grows within an aggregate


def _queries(db: RelayDatabase) -> Queries:
    arrival = compose("i.id::bigint" if db.inbox.columns["id"].is_integer else "NULL::bigint")
    return Queries("ops/sink_lookup", schema=db.schema, table=db.inbox.identifier, arrival=arrival)


def find_in_sink(db: RelayDatabase, sink: str, ids: Sequence[str]) -> dict[str, SinkEntry]:
    """The sink's record of each of these event ids that it has."""
    query = _queries(db)["by_ids"]
    with db.bounded() as conn:
        return {id: SinkEntry(*rest) for id, *rest in conn.run(query, sink=sink, ids=texts(ids))}


def ids_of_aggregate(
    db: RelayDatabase, sink: str, keys: Sequence[str], limit: int, seconds: float
) -> list[str]:
    """An aggregate's newest `limit` event ids, oldest first. `keys` are the forms that its id may have."""
    query = _queries(db)["ids_of_aggregate"]
    with db.bounded(seconds) as conn:
        return [id for (id,) in conn.run(query, sink=sink, keys=texts(keys), limit=limit)][::-1]
