"""A read model from settings alone: one set-based statement for a batch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import psycopg
from psycopg import sql
from pydantic_core import to_json

from relay.arrays import Packed, byteas, encoded_texts, texts
from relay.catalog import Column, Table, has_unique_key, require_table
from relay.config import UpsertSettings
from relay.database import Connection
from relay.errors import ConfigError, describe
from relay.inbox import formats
from relay.inbox.handlers import Handled
from relay.inbox.records import Received
from relay.queries import Queries, commas, compose, fragment, verbatim


def _optional(value: object) -> str | None:
    return None if value is None else str(value)


# Each field of an event: its type in SQL, and how a batch's values are sent.
_FIELDS: dict[str, tuple[str, Callable[[list[Received]], Packed]]] = {
    "event_id": ("text", lambda events: texts([e.id for e in events])),
    "event_type": ("text", lambda events: texts([e.type for e in events])),
    "aggregate_type": ("text", lambda events: texts([e.aggregate_type for e in events])),
    "aggregate_id": ("text", lambda events: texts([e.aggregate_id for e in events])),
    "sequence": ("text", lambda events: texts([_optional(e.sequence) for e in events])),
    "occurred_at": ("text", lambda events: texts([_optional(e.occurred_at) for e in events])),
    "topic": ("text", lambda events: texts([e.topic for e in events])),
    "partition": ("text", lambda events: texts([str(e.partition) for e in events])),
    "offset": ("text", lambda events: texts([str(e.offset) for e in events])),
    "payload": ("jsonb", lambda events: encoded_texts([e.raw for e in events])),
    "headers": ("jsonb", lambda events: encoded_texts([to_json(e.headers) for e in events])),
    "raw": ("bytea", lambda events: byteas([e.raw for e in events])),
}


def _part(name: str, /, **fragments: sql.Composable) -> sql.Composable:
    return fragment("upsert", name, **fragments)


def _all(tests: list[sql.Composable]) -> sql.Composable:
    return sql.SQL(" AND ").join(tests) if tests else sql.SQL("true")


@dataclass(frozen=True)
class _Target:
    """A column of the read model and where its value comes from."""

    column: Column
    source: str
    number: int

    @property
    def name(self) -> sql.Identifier:
        return sql.Identifier(f"c{self.number}")

    @property
    def has(self) -> sql.Identifier:
        return sql.Identifier(f"has{self.number}")

    @property
    def field(self) -> str:
        return "headers" if self.source.startswith("header.") else self.source.partition(".")[0]

    @property
    def value(self) -> sql.Composable:
        """NULL if the event does not give it. A null in the payload is JSON's null."""
        _, _, path = self.source.partition(".")
        if self.source == "now":
            return sql.SQL("now()")
        if self.field == "headers" and path:
            return compose("(headers -> {name})", name=sql.Literal(path))
        return _part("path", path=sql.Literal(path.split("."))) if path else sql.Identifier(self.field)

    @property
    def typed(self) -> sql.Composable:
        column, value = self.column, self.value
        kind = _FIELDS[self.field][0] if self.field in _FIELDS else None
        if column.is_json:
            json = value if kind == "jsonb" else compose("to_jsonb({value})", value=value)
            return _part("json_of", value=json, type=column.type_sql)
        if kind == "jsonb" and column.category == "A":
            return _part("array_of", value=value, type=column.type_sql)
        if kind == "jsonb":
            value = _part("scalar_of", value=value)
        if column.type == "timestamp without time zone":
            value = _part("utc_of", value=value)  # a plain cast would drop the offset
        return compose("{value}::{type}", value=value, type=column.rounding_type_sql)


class UpsertHandler:
    def __init__(
        self, settings: UpsertSettings, setting: str, schema: sql.Identifier, *, as_bytes: bool
    ) -> None:
        self._settings, self._setting, self._schema, self._as_bytes = settings, setting, schema, as_bytes
        for name, source in settings.columns.items():
            field, dot, path = source.partition(".")
            if not (field in ("payload", "header") and path) and (dot or field not in (*_FIELDS, "now")):
                known = ", ".join([*_FIELDS, "payload.PATH", "header.NAME", "now"])
                raise ConfigError(
                    f"{setting}.columns.{name}: {source!r} is not a source. There are: {known}."
                )
            if as_bytes and field == "payload":
                raise ConfigError(
                    f'{setting}.columns.{name}: format = "bytes" has no payload to read. Use raw.'
                )

    def check(self, conn: Connection) -> None:
        settings = self._settings
        table = require_table(
            conn, settings.table, f"{self._setting}.table", "Create it, or correct the name."
        )
        self._targets = [
            _Target(table.column(name, f"{self._setting}.columns"), source, number)
            for number, (name, source) in enumerate(settings.columns.items())
        ]
        self._keys = [target for target in self._targets if target.column.name in settings.key]
        self._version = next(
            (target for target in self._targets if target.column.name == settings.version), None
        )
        self._check_table(conn, table)
        defaults: dict[str, str | None] = dict(conn.run(Queries("upsert")["defaults"], oid=table.oid))
        self._upsert, self._delete = self._upsert_statement(table, defaults), self._delete_statement(table)
        try:
            for statement in (self._upsert, self._delete):
                self._run(conn, statement, [])
        except (psycopg.ProgrammingError, psycopg.DataError) as error:
            raise ConfigError(f"{self._setting}: {table} cannot be written: {describe(error)}") from None

    def _check_table(self, conn: Connection, table: Table) -> None:
        key, version = self._settings.key, self._version
        if not has_unique_key(conn, table, key):
            columns = commas([sql.Identifier(name) for name in key]).as_string()
            raise ConfigError(
                f"{self._setting}.key: {table} needs a unique key: ALTER TABLE {table} ADD UNIQUE ({columns});"
            )
        if version and (version.column.category not in "ND" or version in self._keys):
            raise ConfigError(
                f"{self._setting}.version: name a number or timestamp column that is not in the key."
            )
        for column in table.columns.values():
            if not (column.nullable or column.has_default or column.name in self._settings.columns):
                raise ConfigError(
                    f"{self._setting}.columns: {column.name!r} is NOT NULL with no default. Give it a source."
                )

    def check_payload(self, event: Received) -> None:
        if event.raw is not None and not self._as_bytes:
            formats.check_jsonb(event.raw)

    def apply(self, conn: Connection, events: list[Received], out_of_time: Callable[[], bool]) -> Handled:
        if not self._as_bytes and "payload" not in self._upsert[1]:
            for event in events:  # PostgreSQL will not see these
                self.check_payload(event)
        conn.run(Queries("upsert")["in_utc"])
        stale = 0
        for rows, tombstones in _stretches(events):
            stale += len(rows) - self._run(conn, self._upsert, rows) if rows else 0
            stale += self._run(conn, self._delete, tombstones) if tombstones else 0
        return Handled(len(events), stale)

    @staticmethod
    def _run(conn: Connection, statement: tuple[bytes, list[str]], events: list[Received]) -> int:
        query, fields = statement
        return int(
            psycopg.RawCursor(conn).execute(query, [_FIELDS[f][1](events) for f in fields]).fetchall()[0][0]
        )

    def _incoming(self, targets: list[_Target], required: list[_Target]) -> tuple[sql.Composable, list[str]]:
        fields = sorted({target.field for target in targets} & _FIELDS.keys()) or ["event_id"]
        arrays = [compose(f"${n}::{'bytea' if f == 'raw' else 'text'}[]") for n, f in enumerate(fields, 1)]
        typed = "{typed} AS {name}, {value} IS NOT NULL AS {has}"
        incoming = _part(
            "incoming",
            arrays=commas(arrays),
            names=commas([sql.Identifier(field) for field in fields]),
            sources=commas(
                [compose("{f}::{type}", f=sql.Identifier(f), type=compose(_FIELDS[f][0])) for f in fields]
            ),
            typed=commas(
                [compose(typed, typed=t.typed, name=t.name, value=t.value, has=t.has) for t in targets]
            ),
            required=_all([self._required(target) for target in required]),
        )
        return incoming, fields

    def _required(self, target: _Target) -> sql.Composable:
        value = _part("scalar_of", value=target.value) if "." in target.source else target.value
        message = sql.Literal(f"the event has no {target.source}, which {target.column.name} needs")
        return _part("required", schema=self._schema, value=value, message=message)

    def _matching(self, table: Table) -> dict[str, sql.Composable]:
        same = [compose("t.{column} = i.{name}", column=t.column.identifier, name=t.name) for t in self._keys]
        grows: sql.Composable = sql.SQL("true")
        if version := self._version:
            grows = compose(
                "coalesce(i.{name} > t.{column}, true)", name=version.name, column=version.column.identifier
            )
        return {"table": table.identifier, "same_key": _all(list(same)), "grows": grows}

    def _upsert_statement(self, table: Table, defaults: dict[str, str | None]) -> tuple[bytes, list[str]]:
        version, keys = self._version, commas([target.name for target in self._keys])
        others = [target for target in self._targets if target not in self._keys]
        incoming, fields = self._incoming(self._targets, [*self._keys, *filter(None, [version])])

        def given_or(target: _Target, otherwise: sql.Composable) -> sql.Composable:
            if target in self._keys:
                return compose("i.{name}", name=target.name)
            return compose(
                "CASE WHEN i.{has} THEN i.{name} ELSE {other} END",
                has=target.has,
                name=target.name,
                other=otherwise,
            )

        def last_value(target: _Target) -> sql.Composable:
            as_text = compose("::text" if target.column.category == "A" else "")  # arrays do not nest
            return _part(
                "last_value", value=target.name, has=target.has, as_text=as_text, type=target.column.type_sql
            )

        assignments = [
            compose(
                "{column} = {value}",
                column=t.column.identifier,
                value=given_or(t, sql.Identifier("t", t.column.name)),
            )
            for t in others or self._keys
        ]
        statement = _part(
            "upsert",
            **self._matching(table),
            incoming=incoming,
            keys=keys,
            ranked=_part("ranked", version=version.name, keys=keys) if version else sql.SQL("TABLE incoming"),
            stored_version=sql.Identifier("t", version.column.name) if version else sql.NULL,
            is_newer=_part("is_newer", version=version.name) if version else sql.SQL("true"),
            last_values=commas([last_value(target) for target in others] or [sql.NULL]),
            assignments=commas(assignments),
            columns=commas([target.column.identifier for target in self._targets]),
            new_values=commas(
                [given_or(t, verbatim(defaults[t.column.name] or "NULL")) for t in self._targets]
            ),
        )
        return statement.as_bytes(), fields

    def _delete_statement(self, table: Table) -> tuple[bytes, list[str]]:
        """A tombstone has no payload. A single key column that comes from there takes the record's key."""
        keys = self._keys
        if len(keys) == 1 and keys[0].field == "payload":
            keys = [_Target(keys[0].column, "aggregate_id", keys[0].number)]
        incoming, fields = self._incoming([*keys, *filter(None, [self._version])], keys)
        return _part("delete", **self._matching(table), incoming=incoming).as_bytes(), fields


def _stretches(events: list[Received]) -> Iterator[tuple[list[Received], list[Received]]]:
    """Rows to write and then rows to delete. A new stretch begins where an aggregate returns after a tombstone."""
    rows: list[Received] = []
    tombstones: list[Received] = []
    deleted: set[str | None] = set()
    for event in events:
        if event.raw is None:
            tombstones.append(event)
            deleted.add(event.aggregate_id)
            continue
        if deleted and event.aggregate_id in deleted:
            yield rows, tombstones
            rows, tombstones, deleted = [], [], set()
        rows.append(event)
    yield rows, tombstones
