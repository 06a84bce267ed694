"""Marks an adopted table's history as published.

An order value alone is no safe bound: a transaction that drew a lower one may commit while the marking runs,
when the previous publisher will never see it. So the history is listed once, from one snapshot, and only
those rows are marked. Whatever commits later stays pending, and is at worst sent twice.
"""

import json
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from datetime import datetime
from typing import IO

from psycopg import sql

from relay.config import Settings
from relay.errors import ConfigError, RelayError
from relay.outbox.store.cursor import CursorStore
from relay.outbox.store.deletes import count_own
from relay.outbox.store.mapping import map_outbox
from relay.outbox.store.opening import open_store, store_for
from relay.outbox.store.switch import switch_fragments
from relay.postgres import audit
from relay.postgres.connection import Connection, opening
from relay.postgres.migrations import require_migrated
from relay.postgres.queries import Queries, fragment

BATCH = 2000


@dataclass(frozen=True)
class Summary:
    """The rows that a baseline passes over, and how many it leaves to be published."""

    outbox: str
    action: str
    rows: int
    left: int
    newest_order: int | None
    newest_time: datetime | None


class Baseline:
    """`conn` must have no timeout: one statement may read the whole table."""

    def __init__(
        self,
        conn: Connection,
        settings: Settings,
        up_to: int | None = None,
        before: datetime | None = None,
        slot: str | None = None,
    ) -> None:
        require_migrated(conn, settings.database)
        # Not open_store, which refuses the rows without an order value that a history may consist of.
        mapping = map_outbox(conn, settings)
        self._store = store_for(conn, settings, mapping)
        self._store.check_mode(ConfigError)
        if isinstance(self._store, CursorStore):
            self._store.refuse_if_stopped()
        if before and "created_at" not in mapping.columns:
            raise RelayError(
                f"--before needs a time, and {mapping.table} has none. Set outbox.columns.created_at, or use "
                "--up-to."
            )
        if before and before.tzinfo is None:
            before = conn.value(
                Queries("outbox/baseline")["in_zone"], time=before, zone=settings.outbox.time_zone
            )
        self._conn, self._settings, self._name, self._slot = conn, settings, mapping.name, slot
        self._bounds = {"up_to": up_to, "before": before and before.isoformat()}
        parts: dict[str, sql.Composable] = {
            "table": mapping.table.identifier,
            "pending": self._store.fragments["pending"],
            "order_column": sql.Identifier("o", mapping.columns["id"].name),
            "created_at": mapping.created_at,
            "mark": mapping.marker.mark(),
            "batch": sql.Literal(BATCH),
            **{name: sql.Literal(bound) for name, bound in self._bounds.items()},
        }
        parts["history"] = fragment("outbox/baseline", "history", **parts)
        parts["listed"] = fragment("outbox/baseline", "listed", **parts)
        self._queries, self._history = Queries("outbox/baseline", **parts), parts["history"]
        if slot and slot not in (slots := [name for (name,) in conn.run(self._queries["slots"])]):
            raise RelayError(
                f"This database has no replication slot {slot!r}. It has: {', '.join(slots) or 'none'}."
            )

    def summary(self) -> Summary:
        [counts] = self._conn.run(self._queries["summary"])
        return Summary(self._name, self._settings.outbox.after_publish, *counts)

    def execute(self, reason: str | None, timeout: float, advance: Callable[[int], None]) -> Summary:
        """Returns what was done. An interrupted run keeps its batches, and can be repeated."""
        conn, database = self._conn, self._settings.database
        begin = opening(database.timeout, lock=database.timeout * 0.8, index_plans=True)
        if self._store.has_cursor:
            return self._move_cursor(begin, reason, timeout)
        with self._listing() as (planned, batches):
            if self._slot:
                self._wait_for_slot(timeout)
            done = 0
            for number, line in enumerate(batches):
                relations, ctids, writers = json.loads(line)
                with conn.atomic(begin):
                    if number == 0:
                        self._audit(planned, reason)
                    query = self._queries[planned.action]
                    rows = conn.run(query, relations=relations, ctids=ctids, writers=writers).rowcount
                    if planned.action == "delete":
                        count_own(conn, self._settings, self._name, rows)
                done += rows
                advance(len(ctids))
        return Summary(**{**asdict(planned), "rows": done, "left": planned.left + planned.rows - done})

    def _move_cursor(self, begin: bytes, reason: str | None, timeout: float) -> Summary:
        """The history's ids are listed as ranges, and leave the cursor in one transaction."""
        conn, parts = self._conn, switch_fragments(self._settings, self._store.mapping, self._store.sequence)
        ids = fragment("outbox/switch", "id_ranges", **parts, condition=self._history)
        queries = Queries("outbox/switch", **parts, history_ids=ids)
        with conn.atomic(self._queries["begin_listing"]):
            summary, history = self.summary(), conn.value(queries["list_history"])
        if self._slot:
            self._wait_for_slot(timeout)
        if summary.rows:
            with conn.atomic(begin):
                self._store.lock_lane(0)
                conn.run(queries["pass_history"], ids=history, rows=summary.rows)
                conn.run(queries["note_last_row"])
                self._audit(summary, reason)
        return summary

    def _audit(self, planned: Summary, reason: str | None) -> None:
        detail = json.loads(json.dumps(asdict(planned), default=str)) | {**self._bounds, "slot": self._slot}
        audit.record(self._conn, self._settings.database, "baseline", self._name, reason, detail)

    @contextmanager
    def _listing(self) -> Iterator[tuple[Summary, IO[str]]]:
        """A batch to a line, in a file: the snapshot must not hold vacuum back while the marking runs."""
        with tempfile.TemporaryFile("w+") as file:
            with self._conn.atomic(self._queries["begin_listing"]):
                summary = self.summary()
                self._conn.run(self._queries["list"])
                while rows := self._conn.run(self._queries["next_batch"]).fetchall():
                    print(json.dumps(list(zip(*rows, strict=True))), file=file)
            file.seek(0)
            yield summary, file

    def _wait_for_slot(self, timeout: float) -> None:
        position, deadline = self._conn.value(self._queries["wal_position"]), time.monotonic() + timeout
        while not self._conn.value(self._queries["slot_has_passed"], slot=self._slot, position=position):
            if time.monotonic() >= deadline:
                raise RelayError(
                    f"Slot {self._slot} did not confirm {position} in {timeout:g} s, so nothing was changed. Its "
                    "reader must be running, and confirms only after a later event or heartbeat. Debezium "
                    "does so every offset.flush.interval.ms."
                )
            time.sleep(0.2)


def restart_cursor(conn: Connection, settings: Settings, reason: str | None, *, execute: bool) -> Summary:
    """Counts every row as unpublished again, which is the way on after the sequence has gone back."""
    store = open_store(conn, settings)
    if not (store.has_cursor and store.sequence):
        raise RelayError(
            '--restart is for outbox.after_publish = "leave".', fix="Use `relay replay` instead."
        )
    queries = Queries("outbox/switch", **switch_fragments(settings, store.mapping, store.sequence))
    [(rows, newest, newest_time, is_behind)] = conn.run(queries["restart_summary"])
    if is_behind:
        raise RelayError(
            f"{store.sequence.name} is below the highest id in {store.name}, so publishing would stop again.",
            fix="Move it past that id first:",
            sql=f"SELECT setval({sql.Literal(store.sequence.name).as_string()}, {newest});",
        )
    if execute:
        timeout = settings.database.timeout
        with conn.atomic(opening(timeout, lock=timeout * 0.8)):
            store.lock_lane(0)
            conn.run(queries["restart"])
            audit.record(conn, settings.database, "restart cursor", store.name, reason, {"rows": rows})
    return Summary(store.name, "restart", 0, rows, newest, newest_time)
