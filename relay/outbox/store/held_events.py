"""The rows in an outbox's parked holds, for the operator's commands. Each method works in the caller's transaction."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from psycopg import sql

from relay.errors import RelayError
from relay.outbox.store.base import Store
from relay.postgres.queries import Queries, commas, compose


class HeldRow(NamedTuple):
    """Identifies a parked or held row. The event id tells apart rows that share an order value."""

    lane: int
    hold: bytes
    order: int
    event_id: str | None


class HeldEvents:
    """Lists, reads, corrects and discards them. The rows given to one call must share a lane."""

    def __init__(self, store: Store) -> None:
        self._store, self._conn, mapping = store, store.conn, store.mapping
        columns = [compose("{name}::text", name=sql.Identifier("o", name)) for name in mapping.table.columns]
        own = {"columns": commas(columns), "payload_column": mapping.columns["payload"].identifier}
        self._queries = Queries("outbox/held_events", **store.fragments, **own)

    def find(self, ids: Sequence[str] | None, aggregate: str | None) -> list[Any]:
        """Rows with the fields that `relay parked list` shows."""
        return self._conn.run(self._queries["list"], ids=ids, aggregate=aggregate).fetchall()

    def read(self, rows: Sequence[HeldRow]) -> dict[int, dict[str, object]]:
        """Every column as text, by the row's place in `rows`. A row that has left since it was listed is missing."""
        found = self._conn.run(self._queries["rows"], **_columns(rows))
        return {
            place - 1: dict(zip(self._store.mapping.table.columns, row, strict=True)) for place, *row in found
        }

    def correct(self, row: HeldRow, payload: bytes) -> None:
        value: bytes | str = payload
        if self._store.mapping.columns["payload"].type != "bytea":
            try:
                value = payload.decode("utf-8-sig")
            except UnicodeError:
                raise RelayError("The payload is not UTF-8 text. Save it as UTF-8.") from None
        where = {"lane": row.lane, "id": row.order, "event_id": row.event_id}
        self._require_all(self._conn.run(self._queries["correct"], **where, payload=value).rowcount, [row])

    def discard(self, rows: Sequence[HeldRow]) -> None:
        """Ends the holds that lose their oldest row. Which row that is may have changed since the listing."""
        self._require_all(self._conn.run(self._store.queries["discard"], **_columns(rows)).rowcount, rows)
        headed = self._conn.run(self._queries["holds_headed"], **_columns(rows))
        self._store.holds.release([hold for (hold,) in headed])

    def _require_all(self, changed: int, rows: Sequence[HeldRow]) -> None:
        if changed != len(rows):
            which = "this event" if len(rows) == 1 else f"these {len(rows)} events"
            raise RelayError(
                f"{changed} rows of {self._store.name} are {which}, so none was changed. Fix the rows in SQL."
            )


def _columns(rows: Sequence[HeldRow]) -> dict[str, object]:
    return {
        "lane": rows[0].lane,
        "holds": [row.hold for row in rows],
        "ids": [row.order for row in rows],
        "event_ids": [row.event_id for row in rows],
    }
