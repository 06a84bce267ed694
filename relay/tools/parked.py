"""Parked and held events of both directions. A retry is only asked for here: a daemon does it."""

import codecs
import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from datetime import datetime
from functools import cached_property
from typing import Any, Literal

from psycopg import sql

from relay import audit, limits
from relay.catalog import find_table
from relay.config import Settings
from relay.database import Connection, opening
from relay.errors import RelayError
from relay.inbox.records import as_text
from relay.outbox.table import Outbox
from relay.queries import Queries, commas, compose
from relay.schema import require_migrated, schema_of


@dataclass(frozen=True)
class Entry:
    side: Literal["outbox", "sink"]
    name: str
    state: Literal["parked", "held"]
    event_id: str | None
    event_type: str | None
    aggregate_id: str | None
    topic: str
    error: str | None  # of the event that blocks the hold; None while the hold is being released
    attempts: int
    since: datetime
    retry_at: datetime | None  # None once it waits for an operator
    blocked_by: str | None
    hold: bytes
    row: int  # the order value in an outbox, the row's id in a sink
    lane: int | None

    @property
    def fix(self) -> str | None:
        """The command that frees the aggregate, once the cause is mended."""
        if self.error is None:
            return None
        place = ["--sink", self.name] if self.side == "sink" else ["--outbox"]
        blocker = self.blocked_by if self.state == "held" else self.event_id
        if blocker:
            which = ["--", blocker] if blocker.startswith("-") else [blocker]
        else:
            which = ["--all"] if self.aggregate_id is None else [f"--aggregate={self.aggregate_id}"]
        return shlex.join(["relay", "parked", "retry", *place, *which])

    def public(self) -> dict[str, object]:
        fields = {name: value for name, value in asdict(self).items() if name not in ("hold", "row", "lane")}
        return {**fields, "fix": self.fix}


class Parked:
    def __init__(self, conn: Connection, settings: Settings) -> None:
        require_migrated(conn, settings.database)
        self._conn, self._settings = conn, settings
        self._queries = Queries("parked", schema=schema_of(settings.database))
        # A lane or a hold is free again within one batch, unless its holder is frozen.
        self._begin = opening(settings.database.timeout, lock=settings.database.timeout * 0.8)

    def find(
        self,
        ids: Sequence[str] = (),
        aggregate: str | None = None,
        sink: str | None = None,
        outbox: bool = False,
    ) -> list[Entry]:
        """With neither `sink` nor `outbox`, looks in both directions."""
        conn, filters = self._conn, {"ids": list(ids) or None, "aggregate": aggregate}
        rows: list[Any] = []
        if outbox or sink is None:
            for (name,) in conn.run(self._queries["outboxes_with_holds"]).fetchall():
                described = self._described(name)
                query = self._outbox_queries["of_outbox"] if described else self._queries["heads_of_outbox"]
                rows += conn.run(query, **filters, outbox=name)
        if sink is not None or not outbox:
            rows += conn.run(self._queries["of_sinks"], **filters, sink=sink)
        return [Entry(*row) for row in rows]

    def content(self, entry: Entry) -> dict[str, object] | None:
        """The whole event, or None if it has left since."""
        if entry.side == "outbox":
            row = self._conn.run(self._own(entry)["row"], **_address(entry)).fetchone()
            return dict(zip(self._outbox.mapping.table.columns, row, strict=True)) if row else None
        record = self._conn.run(self._queries["record"], id=entry.row).fetchone()
        if record is None:
            return None
        partition, offset, timestamp, key, value, corrected, names, values = record
        return {
            "partition": partition,
            "offset": offset,
            "timestamp": timestamp,
            "key": as_text(key),
            "value": as_text(value),
            "corrected_value": as_text(corrected),
            "headers": [[as_text(n), as_text(v)] for n, v in zip(names or (), values or (), strict=True)],
        }

    def retry(self, entry: Entry, payload: bytes | None = None) -> bool:
        """Returns False if the event has left since it was found."""
        with self._conn.atomic(self._begin):
            if payload is not None:
                before = self._take_turn(entry)
                if before is None:
                    return False
                self._correct(entry, payload)
                self._audit("correct", entry, None, before)
            return bool(self._conn.run(self._queries[f"retry_in_{entry.side}"], **_address(entry)).rowcount)

    def discard(self, entry: Entry, reason: str | None) -> bool:
        """Returns False if the event has left since it was found."""
        with self._conn.atomic(self._begin):
            content = self._take_turn(entry)
            if content is None:
                return False
            self._audit("discard", entry, reason or entry.error, content)
            if entry.side == "sink":
                self._conn.run(self._queries["discard_in_sink"], **_address(entry))
                return True
            self._change_one_row("discard_in_outbox", entry)
            if entry.state == "parked":
                self._outbox.release(self._conn, [entry.hold])
            return True

    def _take_turn(self, entry: Entry) -> dict[str, object] | None:
        """Waits until no daemon is trying the event, and reads it."""
        if entry.side == "outbox":
            self._own(entry)
            self._conn.run(self._outbox.queries["lock_lane"], lane=entry.lane)
        else:
            self._conn.run(self._queries["lock_sink_hold"], **_address(entry))
        return self.content(entry)

    def _correct(self, entry: Entry, payload: bytes) -> None:
        if len(payload) > limits.EVENT_BYTES:
            raise RelayError(f"The payload is longer than the limit of {limits.EVENT_BYTES:,} bytes.")
        if entry.side == "sink":
            own = self._settings.sinks.get(entry.name)
            exact = own is not None and own.format == "bytes"
            value = payload if exact else payload.removeprefix(codecs.BOM_UTF8)
            self._conn.run(self._queries["correct_in_sink"], id=entry.row, payload=value)
        elif self._outbox.mapping.columns["payload"].type == "bytea":
            self._change_one_row("correct_in_outbox", entry, payload=payload)
        else:
            try:
                self._change_one_row("correct_in_outbox", entry, payload=payload.decode("utf-8-sig"))
            except UnicodeError:
                raise RelayError("The payload is not UTF-8 text. Save it as UTF-8.") from None

    def _change_one_row(self, query: str, entry: Entry, **values: object) -> None:
        changed = self._conn.run(self._outbox_queries[query], **_address(entry), **values).rowcount
        if changed != 1:
            raise RelayError(
                f"{changed} rows of {entry.name} are this event, so none was changed. Mend them in SQL."
            )

    def _audit(self, action: str, entry: Entry, reason: str | None, content: dict[str, object]) -> None:
        detail = {**entry.public(), "content": content}
        del detail["fix"]
        audit.record(self._conn, self._settings.database, action, entry.event_id or "", reason, detail)

    def _described(self, outbox: str) -> bool:
        table = find_table(self._conn, self._settings.outbox.table, "outbox.table")
        return table is not None and outbox == f"{table.schema}.{table.name}"

    def _own(self, entry: Entry) -> Queries:
        if not self._described(entry.name):
            raise RelayError(
                f"This event is in {entry.name}. Run the command with that publisher's settings."
            )
        return self._outbox_queries

    @cached_property
    def _outbox(self) -> Outbox:
        return Outbox.open(self._conn, self._settings)

    @cached_property
    def _outbox_queries(self) -> Queries:
        mapping, parts = self._outbox.mapping, self._outbox.fragments
        columns = [compose("{name}::text", name=sql.Identifier("o", name)) for name in mapping.table.columns]
        own = {"columns": commas(columns), "payload": mapping.columns["payload"].identifier}
        return Queries("parked", **{**parts, **own})


def _address(entry: Entry) -> dict[str, object]:
    return {
        "name": entry.name,
        "hold": entry.hold,
        "id": entry.row,
        "lane": entry.lane,
        "event_id": entry.event_id,
    }
