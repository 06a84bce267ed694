"""Finds, retries, corrects and discards parked and held events, in outboxes and in sinks.

A retry only makes the hold due. A running daemon then tries the event.
"""

import codecs
import shlex
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from itertools import groupby
from typing import Any, Literal

from psycopg.types.json import Jsonb

from relay.config import Settings, limits
from relay.config.patterns import matches
from relay.errors import BadEvent, RegistryUnavailable, RelayError
from relay.errors.causes import cause_of
from relay.errors.text import one_line
from relay.formats import SchemaNeeded, jsontext, load_format
from relay.formats.text import as_text
from relay.inbox.consumer.records import Received
from relay.ops.causes import Cause, Failure, count_causes
from relay.ops.outbox_failures import OutboxFailures
from relay.ops.records import decoded_payload
from relay.outbox.store import Store, open_store
from relay.outbox.store.activity import require_unlocked
from relay.outbox.store.held_events import HeldEvents, HeldRow
from relay.outbox.store.tables import OutboxTable, find_outboxes, outbox_filter
from relay.postgres import audit
from relay.postgres.connection import Connection, opening
from relay.postgres.jsonb import dump_json
from relay.postgres.migrations import require_migrated, schema_of
from relay.postgres.queries import Queries

# Events in one transaction. A discard has all of their content in memory.
_GROUP = 100

Content = dict[str, object]


@dataclass(frozen=True)
class Entry:
    """An event in a hold. The oldest is `parked`, or `waiting` if its handler said that something is down."""

    side: Literal["outbox", "sink"]
    name: str
    state: Literal["parked", "waiting", "held"]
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
    failed_at: datetime | None = None  # the latest failure in a sink. An outbox does not record it
    among_many: bool = field(default=False, kw_only=True)  # a command must then name its outbox

    @property
    def cause(self) -> str | None:
        """The error without its ids."""
        if self.error is None:
            return None
        return cause_of(self.error, self.aggregate_id, self.blocked_by or self.event_id)

    @property
    def blocks(self) -> bool:
        return self.state != "held"

    @property
    def fix(self) -> str | None:
        """The command that retries the event which blocks this aggregate."""
        if self.error is None:
            return None
        place = ["--sink", self.name] if self.side == "sink" else ["--outbox", *[self.name] * self.among_many]
        blocker = self.blocked_by if self.state == "held" else self.event_id
        if blocker:
            which = ["--", blocker] if blocker.startswith("-") else [blocker]
        else:
            which = ["--all"] if self.aggregate_id is None else [f"--aggregate={self.aggregate_id}"]
        return retry_command(*place, *which)

    def fields(self) -> dict[str, object]:
        return {
            name: value
            for name, value in vars(self).items()
            if name not in ("hold", "row", "lane", "among_many")
        }

    def public(self) -> dict[str, object]:
        return {**self.fields(), "cause": self.cause, "fix": self.fix}


class Parked:
    """The parked and held events of one database. Each statement acts on a group of them.

    One of many outboxes that cannot be read or changed stops no other. It is noted in `failures`, and then left alone.
    """

    def __init__(self, conn: Connection, settings: Settings) -> None:
        require_migrated(conn, settings.database)
        self._conn, self._settings = conn, settings
        self._queries = Queries("ops/parked", schema=schema_of(settings.database))
        self._opened: dict[str, tuple[Store, HeldEvents]] = {}
        self.failures = OutboxFailures()
        # A lane or a hold is free again within one batch, unless its holder is frozen.
        self._begin = opening(
            settings.database.timeout, lock=settings.database.timeout * 0.8, index_plans=True
        )

    def find(
        self,
        ids: Sequence[str] = (),
        aggregate: str | None = None,
        sink: str | None = None,
        outbox: bool = False,
        topic: str | None = None,
        error: str | None = None,
        only_outboxes: Sequence[str] = (),
    ) -> list[Entry]:
        """Lists the events that match. With neither `sink` nor `outbox`, looks in both."""
        conn, filters = self._conn, {"ids": list(ids) or None, "aggregate": aggregate}
        rows: list[Any] = []
        if outbox or sink is None:
            is_shown = outbox_filter(conn, self._settings)
            for (name,) in conn.run(self._queries["outboxes_with_holds"]).fetchall():
                if is_shown(name) and name in (only_outboxes or [name]):
                    rows += self._of_outbox(name, list(ids) or None, aggregate)
        if sink is not None or not outbox:
            with conn.atomic(self._begin):
                rows += conn.run(self._queries["of_sinks"], **filters, sink=sink)
        entries = [Entry(*row, among_many=bool(self._settings.outbox.tables)) for row in rows]
        if topic is not None:
            entries = [entry for entry in entries if entry.topic == topic or matches(topic, entry.topic)]
        return entries if error is None else _with_error(entries, error)

    def contents(self, entries: Sequence[Entry]) -> dict[Entry, Content]:
        """The whole events, without those that have left since they were found."""
        found: dict[Entry, Content] = {}
        for group in self._own_groups(entries):
            if group[0].side == "outbox":
                if not self.has_failed(group[0]):
                    with self._contained(group[0].side, group[0].name), self._conn.atomic(self._begin):
                        found |= self._read(group)
                continue
            with self._conn.atomic(self._begin):
                records = self._records(group)
            for entry, record in records.items():  # outside the transaction, since it may fetch a schema
                found[entry] = _record_content(record) | self._decoded(entry, _as_retried(record))
        return found

    def tracebacks(self, entries: Sequence[Entry]) -> dict[Entry, str]:
        """Those of the events that a Python handler failed on."""
        found: dict[Entry, str] = {}
        for group in _groups([entry for entry in entries if entry.side == "sink" and entry.blocks]):
            with self._conn.atomic(self._begin):
                errors = [entry.error for entry in group]
                rows = self._conn.run(self._queries["tracebacks"], **_addresses(group), errors=errors)
                found |= {group[place - 1]: traceback for place, traceback in rows}
        return found

    def _records(self, group: list[Entry]) -> dict[Entry, list[Any]]:
        rows = self._conn.run(self._queries["records"], **_addresses(group))
        return {group[place - 1]: record for place, *record in rows}

    def _decoded(self, entry: Entry, record: Received) -> Content:
        try:
            payload = decoded_payload(self._settings.sinks.get(entry.name), self._settings.registry, record)
        except RegistryUnavailable as error:
            return {"not_decoded": str(error)}
        return {"decoded": payload} if payload else {}

    def content(self, entry: Entry) -> Content | None:
        return self.contents([entry]).get(entry)

    def retry(self, entries: Sequence[Entry]) -> int:
        """Makes the events' holds due now. Returns how many still existed."""
        count = 0
        for group in _groups(entries):
            with self._conn.atomic(self._begin):
                count += self._ask_for_retry(group)
        return count

    def correct(self, entry: Entry, payload: bytes) -> bool:
        """Replaces the payload and asks for a retry. Returns False if the event has left since it was found."""
        [group] = self._own_groups([entry])
        if self.has_failed(entry):
            raise self.failures.errors[entry.name]
        if len(payload) > limits.EVENT_BYTES:
            raise RelayError(f"The payload is longer than the limit of {limits.EVENT_BYTES:,} bytes.")
        if entry.side == "sink":
            payload = self._as_value(entry, payload)
        with self._conn.atomic(self._begin):
            before = self._lock_and_read(group)
            if not before:
                return False
            self._correct(entry, payload)
            self._audit("correct", before, [None])
            self._ask_for_retry(group)
            return True

    def discard(self, entries: Sequence[Entry], reason: str | None) -> int:
        """Moves the events to the audit log. Returns how many still existed."""
        count = 0
        for group in self._own_groups(entries):
            if self.has_failed(group[0]):
                continue
            with self._contained(group[0].side, group[0].name):
                with self._conn.atomic(self._begin):
                    if contents := self._lock_and_read(group):
                        self._audit("discard", contents, [reason or entry.error for entry in contents])
                        self._discard(list(contents))
                count += len(contents)
        return count

    def has_failed(self, entry: Entry) -> bool:
        """Whether the event is in an outbox that is among the `failures`."""
        return entry.side == "outbox" and entry.name in self.failures.errors

    def outbox_names(self) -> list[str]:
        """Every outbox of the database, whether the settings describe it or not."""
        return [name for (name,) in self._conn.run(self._queries["outboxes"])]

    def _contained(self, side: str, name: str) -> AbstractContextManager[None]:
        is_one_of_many = side == "outbox" and self._settings.outbox.is_many
        return self.failures.noting(name, self._conn) if is_one_of_many else nullcontext()

    def _ask_for_retry(self, group: list[Entry]) -> int:
        if group[0].side == "sink":
            return self._conn.run(self._queries["retry_in_sink"], **self._lock_sink_holds(group)).rowcount
        return self._conn.run(self._queries["retry_in_outbox"], **_addresses(group)).rowcount

    def _lock_sink_holds(self, group: list[Entry]) -> dict[str, object]:
        """Returns the query parameters that name the holds which are still there."""
        name, holds = group[0].name, sorted({entry.hold for entry in group})
        found = self._conn.run(self._queries["lock_sink_holds"], name=name, holds=holds).fetchall()
        return {"name": name, "holds": [hold for hold, _ in found], "ctids": [ctid for _, ctid in found]}

    def _discard(self, group: list[Entry]) -> None:
        """Removes the events.

        It checks again which are first in their holds, as that may have changed since `find`.
        """
        conn, addresses = self._conn, _addresses(group)
        if group[0].side == "sink":
            headed = [hold for (hold,) in conn.run(self._queries["discard_in_sink"], **addresses)]
            if heads := [entry for entry in group if entry.hold in headed]:
                conn.run(self._queries["release_in_sink"], **self._lock_sink_holds(heads))
        else:
            self._open(group[0].name).discard(_held_rows(group))

    def _lock_and_read(self, group: list[Entry]) -> dict[Entry, Content]:
        """Waits until no daemon is trying the events, and reads those that are still there."""
        if group[0].side == "outbox":
            self._opened[group[0].name][0].lock_lane(group[0].lane or 0)
        else:
            self._lock_sink_holds(group)
        return self._read(group)

    def _read(self, group: list[Entry]) -> dict[Entry, Content]:
        if group[0].side == "sink":
            return {entry: _record_content(record) for entry, record in self._records(group).items()}
        return {group[place]: row for place, row in self._open(group[0].name).read(_held_rows(group)).items()}

    def _as_value(self, entry: Entry, payload: bytes) -> bytes:
        """A corrected payload as its sink reads it. It may fetch a schema, so it runs outside any transaction."""
        own = self._settings.sinks.get(entry.name)
        if own is None:
            return payload.removeprefix(codecs.BOM_UTF8)
        with self._conn.atomic(self._begin):
            record = self._records([entry]).get(entry)
        wire_format = load_format(own.format)
        wire_format.configure(self._settings.registry, own)
        while True:
            try:
                return wire_format.correction(_as_retried(record).value if record else None, payload)
            except SchemaNeeded as schema:
                schema.fetch()
            except (BadEvent, ValueError) as error:
                why = error if isinstance(error, BadEvent) else jsontext.not_json(error, payload)
                raise RelayError(f"Sink {entry.name} would park this payload too: {why}.") from None

    def _correct(self, entry: Entry, payload: bytes) -> None:
        if entry.side == "sink":
            self._conn.run(self._queries["correct_in_sink"], id=entry.row, payload=payload)
        else:
            self._open(entry.name).correct(_held_rows([entry])[0], payload)

    def _audit(self, action: str, contents: dict[Entry, Content], reasons: list[str | None]) -> None:
        self._conn.run(
            self._queries["audit"],
            actor=audit.actor(),
            action=action,
            subjects=[entry.event_id or "" for entry in contents],
            reasons=reasons,
            details=[Jsonb({**e.fields(), "content": content}, dump_json) for e, content in contents.items()],
        )

    @cached_property
    def _described(self) -> dict[str, OutboxTable]:
        """The outboxes that the settings describe."""
        return {table.name: table for table in find_outboxes(self._conn, self._settings)}

    def _own_groups(self, entries: Sequence[Entry]) -> Iterator[list[Entry]]:
        """Groups the events for transactions. Raises if one is in an outbox that the settings do not describe."""
        for name in {e.name for e in entries if e.side == "outbox" and not self.has_failed(e)}:
            if name not in self._described:
                raise RelayError(
                    f"This event is in {name}.", fix="Run the command with that publisher's settings."
                )
            with self._contained("outbox", name):
                self._open(name)
        return _groups(entries)

    def _open(self, outbox: str) -> HeldEvents:
        """Outside any transaction."""
        if outbox not in self._opened:
            store = open_store(self._conn, self._described[outbox].settings(self._settings))
            self._opened[outbox] = store, HeldEvents(store)
        return self._opened[outbox][1]

    def _of_outbox(self, name: str, ids: list[str] | None, aggregate: str | None) -> list[Any]:
        """If the table cannot be read, its holds still say which events are parked."""
        conn = self._conn
        if name in self._described:
            with self._contained("outbox", name):
                if self._settings.outbox.is_many:
                    require_unlocked(conn, self._settings, self._described[name])
                events = self._open(name)
                with conn.atomic(self._begin):
                    return events.find(ids, aggregate)
        with conn.atomic(self._begin):
            return conn.run(
                self._queries["heads_of_outbox"], ids=ids, aggregate=aggregate, outbox=name
            ).fetchall()


def causes_among(entries: Sequence[Entry]) -> list[Cause]:
    return count_causes(
        Failure(
            f"{e.side} {e.name}",
            e.state == "waiting",
            e.error,
            e.aggregate_id,
            e.event_id,
            e.since,
            e.failed_at,
        )
        for e in entries
        if e.blocks and e.error is not None
    )


def outbox_selector(settings: Settings, outbox: str) -> list[str]:
    """The words with which `relay parked` chooses this outbox."""
    return ["--outbox", outbox] if settings.outbox.tables else ["--outbox"]


def retry_command(*selectors: str) -> str:
    return " ".join(map(_quote, ["relay", "parked", "retry", *selectors]))


def _with_error(entries: list[Entry], text: str) -> list[Entry]:
    """The events whose cause is `text`. If there are none, those whose cause or error contains it.

    So a pasted cause picks what was counted under it, even if another cause begins with the same words.
    """
    wanted = _as_printed(text)
    if not wanted:
        raise RelayError(
            "--error is empty, and would match every event.", fix="Give some text, or use --all."
        )
    failed = [(entry, _as_printed(entry.cause or "")) for entry in entries]
    return [entry for entry, cause in failed if cause == wanted] or [
        entry for entry, cause in failed if wanted in cause or wanted in _as_printed(entry.error or "")
    ]


def _as_printed(text: str) -> str:
    return one_line(" ".join(text.split()))


def _groups(entries: Sequence[Entry]) -> Iterator[list[Entry]]:
    """Splits events into one group for each transaction: of one lane or sink, in the order that a batch locks
    holds.

    Held events come first, because a daemon may release them as soon as their parked event is gone.
    """
    ordered = sorted(entries, key=lambda e: (e.side, e.name, e.lane or 0, e.hold, e.state != "held"))
    for _, same in groupby(ordered, key=lambda e: (e.side, e.name, e.lane)):
        group = list(same)
        yield from (group[start : start + _GROUP] for start in range(0, len(group), _GROUP))


def _quote(word: str) -> str:
    """Quotes a word for a shell, and escapes characters that a terminal would act on."""
    if word.isprintable():
        if "'" in word and not any(special in word for special in '"$`\\!'):
            return f'"{word}"'  # easier to read than shlex's form of a single quote
        return shlex.quote(word)
    plain = (
        chr(byte) if 32 <= byte < 127 and byte not in b"'\\" else f"\\x{byte:02x}" for byte in word.encode()
    )
    return f"$'{''.join(plain)}'"


def _addresses(group: list[Entry]) -> dict[str, object]:
    return {
        "name": group[0].name,
        "holds": [entry.hold for entry in group],
        "ids": [entry.row for entry in group],
    }


def _held_rows(group: list[Entry]) -> list[HeldRow]:
    return [HeldRow(entry.lane or 0, entry.hold, entry.row, entry.event_id) for entry in group]


def _as_retried(record: list[Any]) -> Received:
    *_, key, value, corrected, names, values = record
    headers = list(zip(map(bytes.decode, names or ()), values or (), strict=True))
    return Received("", key=key, value=value if corrected is None else corrected, raw_headers=headers)


def _record_content(record: list[Any]) -> Content:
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
