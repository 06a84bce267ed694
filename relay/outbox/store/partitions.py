"""Retention for a range-partitioned outbox with a cursor: it drops whole partitions, and deletes no row."""

from datetime import datetime

from psycopg import sql

from relay.outbox.store.base import Store
from relay.postgres.catalog import Column
from relay.postgres.queries import Queries


class Partitions:
    """The partitions of an outbox that is divided by ranges of its id or of its creation time."""

    def __init__(self, store: Store, key: Column) -> None:
        self._store, self._conn, self._key = store, store.conn, key

    @classmethod
    def of(cls, store: Store) -> "Partitions | None":
        """None if retention must delete rows instead: the table is not divided so, or this role does not own it."""
        if not (store.has_cursor and store.mapping.table.partitioned):
            return None
        name = store.conn.value(Queries("outbox/partitions", **store.fragments)["key"])
        columns = store.mapping.columns
        keys = [
            columns[ours] for ours in ("id", "created_at") if ours in columns and columns[ours].name == name
        ]
        return cls(store, keys[0]) if keys else None

    def drop_expired(self, cutoff: datetime, *, dry_run: bool) -> int:
        """Drops each partition whose range has ended, and whose rows are all published and older than `cutoff`.

        Returns their rows. Raises LockNotAvailable if the table stays in use for too long.
        """
        listing = Queries("outbox/partitions", **self._store.fragments)["partitions"]
        found = self._conn.run(listing).fetchall()
        return sum(
            self._drop(sql.Identifier(schema, name), bound, cutoff, dry_run) for schema, name, bound in found
        )

    def _drop(self, partition: sql.Identifier, bound: str, cutoff: datetime, dry_run: bool) -> int:
        conn, store = self._conn, self._store
        own = {"partition": partition, "key": self._key.identifier, "key_type": self._key.type_sql}
        queries = Queries("outbox/partitions", **store.fragments, **own)
        ended = "ended_by_id" if self._key == store.mapping.columns["id"] else "ended_by_time"
        with conn.atomic(store.begin):
            if not conn.value(queries[ended], bound=bound, cutoff=cutoff) or conn.value(
                queries["has_unfinished_rows"]
            ):
                return 0
            [(rows, all_old)] = conn.run(queries["survey"], cutoff=cutoff)
        if not all_old:
            return 0
        if not dry_run:
            with conn.atomic(store.begin):
                conn.run(queries["lock"])
                if conn.value(
                    queries["has_unfinished_rows"]
                ):  # a row may have been committed since the last look
                    return 0
                conn.run(queries["drop"])
        return int(rows)
