"""What a sink has done with given events."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from relay.maintenance.site import Site
from relay.postgres.arrays import texts
from relay.postgres.queries import Queries, compose


class Taken(NamedTuple):
    state: str  # applied, stored, held (which takes in parked) or discarded
    at: datetime | None
    aggregate_id: str | None
    event_type: str | None
    topic: str | None
    partition: int | None
    offset: int | None
    arrival: int | None  # grows within an aggregate


def _queries(site: Site) -> Queries:
    arrival = compose("i.id::bigint" if site.inbox.columns["id"].is_integer else "NULL::bigint")
    return Queries("ops/taken", schema=site.schema, table=site.inbox.identifier, arrival=arrival)


def taken_by(site: Site, sink: str, ids: Sequence[str]) -> dict[str, Taken]:
    query = _queries(site)["by_ids"]
    with site.bounded() as conn:
        return {id: Taken(*rest) for id, *rest in conn.run(query, sink=sink, ids=texts(ids))}


def ids_of_aggregate(site: Site, sink: str, keys: Sequence[str], limit: int, seconds: float) -> list[str]:
    """The newest `limit`, oldest first. `keys` are the forms that the aggregate's id may have."""
    query = _queries(site)["ids_of_aggregate"]
    with site.bounded(seconds) as conn:
        return [id for (id,) in conn.run(query, sink=sink, keys=texts(keys), limit=limit)][::-1]
