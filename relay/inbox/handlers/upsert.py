"""The `upsert` handler: keeps a read model from settings alone, with one set-based statement for each batch."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import psycopg
from psycopg import sql

from relay.config import UpsertSettings
from relay.errors import ConfigError
from relay.errors.text import describe
from relay.formats import Format, jsontext
from relay.inbox.apply.overlap import Prepacker
from relay.inbox.consumer.records import Received
from relay.inbox.handlers.base import Handled
from relay.inbox.handlers.sources import FIELDS, Target, check_source, part, sent_events
from relay.postgres.catalog import Table, has_unique_key, require_table
from relay.postgres.connection import Connection
from relay.postgres.queries import Queries, commas, compose, verbatim

_QUERIES = Queries("inbox/upsert")


class _Raced(Exception):
    """Another transaction changed a row between the statement's reading and its writing."""


class _BatchStatement:
    """A statement whose parameters are arrays of the events' `fields`."""

    def __init__(self, query: bytes, fields: list[str]) -> None:
        self.query, self.fields = query, fields
        self.prepacker = Prepacker(lambda events: [FIELDS[field][1](events) for field in fields])

    def run(self, conn: Connection, events: list[Received]) -> tuple[Any, ...]:
        return psycopg.RawCursor(conn).execute(self.query, self.prepacker.take(events)).fetchall()[0]


def _all(tests: list[sql.Composable]) -> sql.Composable:
    return sql.SQL(" AND ").join(tests) if tests else sql.SQL("true")


def _fields_of(targets: Iterable[Target]) -> list[str]:
    return sorted({target.field for target in targets} & FIELDS.keys()) or ["event_id"]


class UpsertHandler:
    """Writes each event to its row of a table, and deletes the row for a tombstone. `check` builds its statements."""

    def __init__(
        self, settings: UpsertSettings, setting: str, schema: sql.Identifier, wire_format: Format
    ) -> None:
        self._settings, self._setting, self._schema = settings, setting, schema
        self._as_bytes = not wire_format.is_json
        for name, source in settings.columns.items():
            check_source(source, f"{setting}.columns.{name}", wire_format)
        if any(settings.columns[name] == "now" for name in filter(None, [*settings.key, settings.version])):
            raise ConfigError(
                '"now" is the same for a whole batch, so it can be neither key nor version.',
                setting=setting,
                fix='Use a field of the event, such as "sequence".',
            )

    def check(self, conn: Connection) -> None:
        settings = self._settings
        table = require_table(
            conn, settings.table, f"{self._setting}.table", "Create it, or correct the name."
        )
        self._targets = [
            Target(table.column(name, f"{self._setting}.columns"), source, number)
            for number, (name, source) in enumerate(settings.columns.items())
        ]
        self._keys = keys = [target for target in self._targets if target.column.name in settings.key]
        # A tombstone has no payload. A single key column that comes from there takes the record's key.
        from_payload = len(keys) == 1 and keys[0].field == "payload"
        self._tombstone_keys = (
            [Target(keys[0].column, "aggregate_id", keys[0].number)] if from_payload else keys
        )
        self._version = next(
            (target for target in self._targets if target.column.name == settings.version), None
        )
        self._check_table(conn, table)
        defaults: dict[str, str | None] = dict(conn.run(_QUERIES["defaults"], oid=table.oid))
        self._upsert = self._upsert_statement(table, defaults, locking=False)
        self._locking_upsert = self._upsert_statement(table, defaults, locking=True)
        self._delete, self._phases = self._delete_statement(table), self._phases_statement()
        try:
            for statement in (self._upsert, self._delete):
                statement.run(conn, [])
        except (psycopg.ProgrammingError, psycopg.DataError) as error:
            raise ConfigError(
                f"{table} cannot be written: {describe(error)}", setting=self._setting
            ) from None

    def _check_table(self, conn: Connection, table: Table) -> None:
        key, version = self._settings.key, self._version
        if not has_unique_key(conn, table, key):
            columns = commas([sql.Identifier(name) for name in key]).as_string()
            raise ConfigError(
                f"{table} needs a unique key:",
                setting=f"{self._setting}.key",
                sql=f"ALTER TABLE {table} ADD UNIQUE ({columns});",
            )
        if version and (version.column.category not in "ND" or version in self._keys):
            raise ConfigError(
                "name a number or timestamp column that is not in the key.",
                setting=f"{self._setting}.version",
            )
        for column in table.columns.values():
            if not (column.nullable or column.has_default or column.name in self._settings.columns):
                raise ConfigError(
                    f"{column.name!r} is NOT NULL with no default.",
                    setting=f"{self._setting}.columns",
                    fix="Give it a source.",
                )

    @property
    def prepacker(self) -> Prepacker[Any]:
        return self._upsert.prepacker

    def check_payload(self, event: Received) -> None:
        if event.raw is not None and not self._as_bytes:
            jsontext.check_jsonb(event.raw)

    def apply(self, conn: Connection, events: list[Received], out_of_time: Callable[[], bool]) -> Handled:
        if not self._as_bytes and "payload" not in self._upsert.fields:
            for event in events:  # PostgreSQL will not see these
                self.check_payload(event)
        conn.run(_QUERIES["begin"])
        try:
            stale = self._write(conn, events, self._upsert)
        except (_Raced, psycopg.errors.UniqueViolation):
            # Locking every row first would slow every batch, for a race that few read models have.
            conn.run(_QUERIES["undo"])
            stale = self._write(conn, events, self._locking_upsert)
        return Handled(len(events), stale)

    def _write(self, conn: Connection, events: list[Received], upsert: _BatchStatement) -> int:
        """Returns how many events were stale."""
        stale = 0
        for rows, tombstones in self._in_phases(conn, events):
            if rows:
                newer, raced = upsert.run(conn, rows)
                if raced and upsert is self._upsert:
                    raise _Raced
                stale += len(rows) - int(newer)
            if tombstones:
                stale += self._delete.run(conn, tombstones)[0]
        return stale

    def _in_phases(
        self, conn: Connection, events: list[Received]
    ) -> list[tuple[list[Received], list[Received]]]:
        """Splits a batch into phases of rows to write and then to delete. A key's events after a tombstone go in
        the next.
        """
        if not any(event.raw is None for event in events):
            return [(events, [])]
        phases: dict[int, tuple[list[Received], list[Received]]] = defaultdict(lambda: ([], []))
        for event, phase in zip(events, self._phases.run(conn, events)[0], strict=True):
            phases[phase][event.raw is None].append(event)
        return [phases[phase] for phase in sorted(phases)]

    def _incoming(self, targets: list[Target], required: list[Target]) -> sql.Composable:
        given = {t: sql.Literal(True) if t in required else t.value for t in targets}
        typed = [part("typed", typed=t.typed, name=t.name, value=given[t], has=t.has) for t in targets]
        return part(
            "incoming",
            sent=sent_events(_fields_of(targets)),
            typed=commas(typed),
            required=_all([self._required(target) for target in required]),
        )

    def _required(self, target: Target) -> sql.Composable:
        message = sql.Literal(f"the event has no {target.source}, which {target.column.name} needs")
        return part("required", schema=self._schema, value=target.scalar, message=message)

    def _matching(self, table: Table) -> dict[str, sql.Composable]:
        same = [compose("t.{column} = i.{name}", column=t.column.identifier, name=t.name) for t in self._keys]
        return {"table": table.identifier, "same_key": _all(list(same))}

    def _upsert_statement(
        self, table: Table, defaults: dict[str, str | None], *, locking: bool
    ) -> _BatchStatement:
        version, keys = self._version, commas([target.name for target in self._keys])
        others = [target for target in self._targets if target not in self._keys]
        stored_version = sql.Identifier("t", version.column.name) if version else sql.SQL("NULL::integer")

        def given_or(target: Target, otherwise: sql.Composable) -> sql.Composable:
            if target in self._keys:
                return compose("i.{name}", name=target.name)
            return part("given_or", has=target.has, name=target.name, otherwise=otherwise)

        def default(target: Target) -> sql.Composable:
            expression = verbatim(defaults[target.column.name] or "NULL")
            return compose("({value})::{type}", value=expression, type=target.column.type_sql)

        def last_value(target: Target) -> sql.Composable:
            as_text = compose("::text" if target.column.category == "A" else "")  # arrays do not nest
            return part(
                "last_value", value=target.name, has=target.has, as_text=as_text, type=target.column.type_sql
            )

        assignments = [
            t.column.identifier + sql.SQL(" = ") + given_or(t, sql.Identifier("t", t.column.name))
            for t in others or self._keys
        ]
        statement = part(
            "upsert",
            **self._matching(table),
            incoming=self._incoming(self._targets, [*self._keys, *filter(None, [version])]),
            keys=keys,
            ranked=part("ranked", version=version.name, keys=keys) if version else sql.SQL("TABLE incoming"),
            stored_version=stored_version,
            lock=sql.SQL("FOR NO KEY UPDATE" if locking else ""),
            unchanged=sql.SQL("true") if locking else part("unchanged", stored_version=stored_version),
            is_newer=part("is_newer", version=version.name) if version else sql.SQL("true"),
            last_values=commas([last_value(target) for target in others] or [sql.NULL]),
            assignments=commas(assignments),
            columns=commas([target.column.identifier for target in self._targets]),
            new_values=commas([given_or(target, default(target)) for target in self._targets]),
        )
        return _BatchStatement(statement.as_bytes(), _fields_of(self._targets))

    def _delete_statement(self, table: Table) -> _BatchStatement:
        version = self._version
        targets = [*self._tombstone_keys, *filter(None, [version])]
        grows = part("grows", name=version.name, column=version.column.identifier) if version else _all([])
        incoming = self._incoming(targets, self._tombstone_keys)
        statement = part("delete", **self._matching(table), incoming=incoming, grows=grows)
        return _BatchStatement(statement.as_bytes(), _fields_of(targets))

    def _phases_statement(self) -> _BatchStatement:
        """Gives each event its phase. It runs in PostgreSQL, which alone knows that keys such as 7 and 007 are
        equal.
        """
        fields = ["tombstone", *_fields_of([*self._keys, *self._tombstone_keys])]
        keys = [
            part("either_key", of_tombstone=of_tombstone.typed, of_row=of_row.typed)
            for of_tombstone, of_row in zip(self._tombstone_keys, self._keys, strict=True)
        ]
        return _BatchStatement(part("phases", sent=sent_events(fields), keys=commas(keys)).as_bytes(), fields)
