"""The `upsert` handler: keeps a read model from settings alone, with one set-based statement for each batch."""

from collections import defaultdict
from collections.abc import Callable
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
from relay.inbox.handlers.children import ChildTable
from relay.inbox.handlers.sources import Target, check_source, part
from relay.inbox.handlers.statements import (
    QUERIES,
    BatchStatement,
    SentEvents,
    TargetTable,
    all_of,
    given_or,
    same_key,
    typed_columns,
)
from relay.inbox.handlers.tombstones import TombstoneKeys
from relay.postgres.catalog import Table, has_unique_key, require_table
from relay.postgres.connection import Connection
from relay.postgres.queries import commas, compose


class _Raced(Exception):
    """Another transaction changed a row between the statement's reading and its writing."""


class UpsertHandler:
    """Writes each event to its row of a table, or deletes the row. `check` builds its statements."""

    def __init__(
        self,
        settings: UpsertSettings,
        setting: str,
        schema: sql.Identifier,
        wire_format: Format,
        *,
        key_is_aggregate: bool,
    ) -> None:
        typed = ("payload", "item", *["aggregate_id"] * key_is_aggregate)
        self._typed_fields = frozenset(typed if wire_format.has_types else ())
        self._settings, self._setting, self._schema, self._format = settings, setting, schema, wire_format
        self._deleting_types = frozenset(settings.delete_on)
        for name, source in settings.columns.items():
            check_source(source, f"{setting}.columns.{name}", wire_format)
        for place, child in enumerate(settings.children):
            if not wire_format.is_json:
                raise ConfigError(
                    f'format = "{wire_format.name}" has no payload to read.', setting=f"{setting}.children"
                )
            for name, source in child.columns.items():
                check_source(source, f"{setting}.children.{place}.columns.{name}", wire_format, of_child=True)
        if any(
            settings.columns[name].name == "now" for name in filter(None, [*settings.key, settings.version])
        ):
            raise ConfigError(
                '"now" is the same for a whole batch, so it can be neither key nor version.',
                setting=setting,
                fix='Use a field of the event, such as "sequence".',
            )
        if settings.version and settings.columns[settings.version].value is not None:
            raise ConfigError(
                "with a constant, every event but a row's first would be stale.",
                setting=f"{setting}.version",
                fix='Use a field of the event, such as "sequence".',
            )

    def check(self, conn: Connection) -> None:
        settings, setting = self._settings, self._setting
        table = require_table(conn, settings.table, f"{setting}.table", "Create it, or correct the name.")
        self._own = TargetTable(
            conn, table, settings.columns, f"{setting}.columns", typed_fields=self._typed_fields
        )
        targets = self._own.targets
        self._keys = [target for target in targets if target.column.name in settings.key]
        self._version = next((target for target in targets if target.column.name == settings.version), None)
        self._check_table(conn, table)
        self._tombstone_keys = TombstoneKeys(self._keys, self._format)
        self._children = [
            ChildTable(conn, child, f"{setting}.children.{place}", self._schema, self._own, self._keys)
            for place, child in enumerate(settings.children)
        ]
        if len({table.oid, *(child.table.oid for child in self._children)}) <= len(self._children):
            raise ConfigError(
                "a table is named twice, and one array would replace the other's rows.",
                setting=f"{setting}.children",
                fix="Give each array a table of its own.",
            )
        self._upsert, self._locking_upsert = (self._upsert_statement(locking=each) for each in (False, True))
        self._delete, self._phases = self._delete_statement(), self._phases_statement()
        written = table
        try:
            self._upsert.run(conn, [])
            for child in self._children:
                written = child.table
                child.replace(conn, [])
            written = table
            self._delete.run(conn, [])
        except (psycopg.ProgrammingError, psycopg.DataError) as error:
            raise ConfigError(f"{written} cannot be written: {describe(error)}", setting=setting) from None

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
        self._own.require_every_source()

    @property
    def prepacker(self) -> Prepacker[Any]:
        return self._upsert.prepacker

    def check_payload(self, event: Received) -> None:
        if event.raw is not None and self._format.is_json and not event.as_json:
            jsontext.check_jsonb(event.raw)

    def apply(self, conn: Connection, events: list[Received], out_of_time: Callable[[], bool]) -> Handled:
        if self._format.is_json and "payload" not in self._upsert.sent.fields:
            for event in events:  # PostgreSQL will not see these
                self.check_payload(event)
        conn.run(QUERIES["begin"])
        try:
            stale = self._write(conn, events, self._upsert)
        except (_Raced, psycopg.errors.UniqueViolation):
            # Locking every row first would slow every batch, for a race that few read models have.
            conn.run(QUERIES["undo"])
            stale = self._write(conn, events, self._locking_upsert)
        return Handled(len(events), stale)

    def _write(self, conn: Connection, events: list[Received], upsert: BatchStatement) -> int:
        """Returns how many events were stale."""
        stale = 0
        for rows, deletes in self._in_phases(conn, events):
            if rows:
                newer, raced, places = upsert.run(conn, rows)
                if raced and upsert is self._upsert:
                    raise _Raced
                stale += len(rows) - int(newer)
                for child in self._children:
                    child.replace(conn, [rows[place - 1] for place in places])
            if deletes:
                stale += self._delete.run(conn, deletes)[0]
        return stale

    def _in_phases(
        self, conn: Connection, events: list[Received]
    ) -> list[tuple[list[Received], list[Received]]]:
        """Splits a batch into phases of rows to write and then to delete. A key's events after a delete go next."""
        types = self._deleting_types
        deleting = [event.raw is None or event.type in types for event in events]
        if not any(deleting):
            return [(events, [])]
        events = list(map(self._tombstone_keys.fill_in, events))
        phases: dict[int, tuple[list[Received], list[Received]]] = defaultdict(lambda: ([], []))
        for event, deletes, phase in zip(events, deleting, self._phases.run(conn, events)[0], strict=True):
            phases[phase][deletes].append(event)
        return [phases[phase] for phase in sorted(phases)]

    def _required(self, target: Target) -> sql.Composable:
        message = sql.Literal(f"the event has no {target.source.name}, which {target.column.name} needs")
        return part("required", schema=self._schema, value=target.scalar, message=message)

    def _upsert_statement(self, *, locking: bool) -> BatchStatement:
        version, targets, keys = self._version, self._own.targets, commas([key.name for key in self._keys])
        others, required = (
            [t for t in targets if t not in self._keys],
            [*self._keys, *filter(None, [version])],
        )
        stored_version = sql.Identifier("t", version.column.name) if version else sql.SQL("NULL::integer")
        matching = {"table": self._own.table.identifier, "same_key": same_key(self._keys)}

        def last_value(target: Target) -> sql.Composable:
            as_text = compose("::text" if target.column.category == "A" else "")  # arrays do not nest
            return part(
                "last_value", value=target.name, has=target.has, as_text=as_text, type=target.column.type_sql
            )

        def key_value(target: Target) -> sql.Composable:
            return compose("i.{name}", name=target.name)

        assigned = {t: given_or(t, sql.Identifier("t", t.column.name)) for t in others}
        assigned = assigned or {key: key_value(key) for key in self._keys if not key.column.generated}
        update = part(
            "update" if assigned else "only_lock",
            **matching,
            assignments=commas(
                [t.column.identifier + sql.SQL(" = ") + value for t, value in assigned.items()]
            ),
            unchanged=sql.SQL("true") if locking else part("unchanged", stored_version=stored_version),
        )
        sent, typed = SentEvents(targets), typed_columns(targets, self._schema, required)
        statement = part(
            "upsert",
            **matching,
            incoming=part(
                "incoming", sent=sent.rows, typed=typed, required=all_of([*map(self._required, required)])
            ),
            keys=keys,
            ranked=part("ranked", version=version.name, keys=keys) if version else sql.SQL("TABLE incoming"),
            stored_version=stored_version,
            lock=sql.SQL("FOR NO KEY UPDATE" if locking else ""),
            is_newer=part("is_newer", version=version.name) if version else sql.SQL("true"),
            last_values=commas([last_value(target) for target in others] or [sql.NULL]),
            update=update,
            columns=commas([target.column.identifier for target in targets]),
            new_values=commas(
                [key_value(t) if t in self._keys else self._own.given_or_default(t) for t in targets]
            ),
            places=part("places") if self._children else sql.NULL,
        )
        return BatchStatement(statement, sent)

    def _delete_statement(self) -> BatchStatement:
        version, children = self._version, self._children
        targets, tests = [*self._keys, *filter(None, [version])], [*map(self._required, self._keys)]
        if version:
            tests.append(part("unless_tombstone", test=self._required(version)))
        sent, typed = SentEvents(targets, "tombstone"), typed_columns(targets, self._schema, self._keys)
        linked = {column.name for child in children for column in child.links.values()}
        orphans = [
            part(
                "orphans",
                name=sql.Identifier(f"orphans{n}"),
                child=c.table.identifier,
                same_parent=c.same_parent,
            )
            for n, c in enumerate(children)
        ]
        statement = part(
            "delete",
            table=self._own.table.identifier,
            same_key=same_key(self._keys),
            incoming=part("incoming", sent=sent.rows, typed=typed, required=all_of(tests)),
            grows=part("grows", name=version.name, column=version.column.identifier)
            if version
            else all_of([]),
            parent_columns=commas([sql.Identifier("t", name) for name in sorted(linked)] or [sql.NULL]),
            orphans=sql.Composed(orphans),
        )
        return BatchStatement(statement, sent)

    def _phases_statement(self) -> BatchStatement:
        """Gives each event its phase. Only PostgreSQL knows that keys such as 7 and 007 are equal."""
        sent = SentEvents(self._keys, "tombstone", "event_type")
        keys = commas([key.typed(self._schema) for key in self._keys])
        deletes = part("deletes", types=sql.Literal(self._settings.delete_on))
        return BatchStatement(part("phases", sent=sent.rows, keys=keys, deletes=deletes), sent)
