"""Parked and held events of both directions. A retry is only asked for here: a daemon does it."""

import codecs
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from itertools import groupby
from typing import Any, Literal

from psycopg import sql

from relay import audit, limits
from relay.catalog import find_table
from relay.config import Settings
from relay.database import Connection, opening
from relay.errors import BadEvent, RelayError
from relay.inbox import formats
from relay.inbox.records import as_text
from relay.outbox.table import Outbox
from relay.queries import Queries, commas, compose
from relay.schema import require_migrated, schema_of

_GROUP = 200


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
        return " ".join(map(_quote, ["relay", "parked", "retry", *place, *which]))

    def public(self) -> dict[str, object]:
        fields = {name: value for name, value in vars(self).items() if name not in ("hold", "row", "lane")}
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
                described = name == self._described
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

    def retry(self, entries: Sequence[Entry]) -> int:
        """Returns how many were still there."""
        count = 0
        for group in _groups(entries):
            with self._conn.atomic(self._begin):
                count += sum(map(self._ask_for_retry, group))
        return count

    def correct(self, entry: Entry, payload: bytes) -> bool:
        """Replaces the payload and asks for a retry. Returns False if the event has left since it was found."""
        with self._conn.atomic(self._begin):
            before = self._take_turn(entry)
            if before is None:
                return False
            self._correct(entry, payload)
            self._audit("correct", entry, None, before)
            self._ask_for_retry(entry)
            return True

    def discard(self, entries: Sequence[Entry], reason: str | None) -> int:
        """Returns how many were still there."""
        for entry in entries:
            if entry.side == "outbox":
                self._own(entry)  # a refusal comes before the first discard
        count = 0
        for group in _groups(entries):
            with self._conn.atomic(self._begin):
                count += sum(self._discard(entry, reason) for entry in group)
        return count

    def _ask_for_retry(self, entry: Entry) -> bool:
        return bool(self._conn.run(self._queries[f"retry_in_{entry.side}"], **_address(entry)).rowcount)

    def _discard(self, entry: Entry, reason: str | None) -> bool:
        content = self._take_turn(entry)
        if content is None:
            return False
        self._audit("discard", entry, reason or entry.error, content)
        if entry.side == "sink":
            self._conn.run(self._queries["discard_in_sink"], **_address(entry))
            return True
        self._change_one_row("discard_in_outbox", entry)
        # Asked again: an event that was held when it was found may be the parked one by now.
        if self._conn.value(self._queries["heads_its_hold"], **_address(entry)):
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
            if own is not None and not exact:
                try:
                    formats.check_jsonb(value)
                except BadEvent as error:
                    raise RelayError(f"Sink {entry.name} would park this payload too: {error}.") from None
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

    @cached_property
    def _described(self) -> str | None:
        """The outbox that the settings describe."""
        table = find_table(self._conn, self._settings.outbox.table, "outbox.table")
        return f"{table.schema}.{table.name}" if table else None

    def _own(self, entry: Entry) -> Queries:
        if entry.name != self._described:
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


def _groups(entries: Sequence[Entry]) -> Iterator[list[Entry]]:
    """A transaction's worth at a time: of one lane or one sink, with holds in the order that a batch locks them.

    Held events come first: once their parked event is gone, a daemon may carry them.
    """
    ordered = sorted(entries, key=lambda e: (e.side, e.name, e.lane or 0, e.hold, e.state != "held"))
    for _, same in groupby(ordered, key=lambda e: (e.side, e.name, e.lane)):
        group = list(same)
        yield from (group[start : start + _GROUP] for start in range(0, len(group), _GROUP))


def _quote(word: str) -> str:
    """For a shell, with nothing in it that a terminal would act on."""
    if word.isprintable():
        return shlex.quote(word)
    plain = (
        chr(byte) if 32 <= byte < 127 and byte not in b"'\\" else f"\\x{byte:02x}" for byte in word.encode()
    )
    return f"$'{''.join(plain)}'"


def _address(entry: Entry) -> dict[str, object]:
    return {
        "name": entry.name,
        "hold": entry.hold,
        "id": entry.row,
        "lane": entry.lane,
        "event_id": entry.event_id,
    }
