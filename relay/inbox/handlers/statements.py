"""The parts that an upsert's statements share: a batch as rows, and a table's columns with their sources."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import psycopg
from psycopg import sql

from relay.config import ColumnSource
from relay.errors import ConfigError
from relay.formats import values
from relay.inbox.apply.overlap import Prepacker
from relay.inbox.consumer.records import Received
from relay.inbox.handlers.column_text import value_at
from relay.inbox.handlers.sources import FIELDS, Target, part
from relay.postgres.arrays import Packed, encoded_texts
from relay.postgres.catalog import Table
from relay.postgres.connection import Connection
from relay.postgres.queries import Queries, commas, compose, verbatim

QUERIES = Queries("inbox/upsert")


class SentEvents:
    """A batch as rows, with the fields that `targets` need and any `more`. An item is an element of `array`."""

    def __init__(self, targets: Iterable[Target], *more: str, array: Target | None = None) -> None:
        targets, self._array = [*targets, *filter(None, [array])], array
        self._with_text = [target for target in targets if target.needs_text]
        self.fields = sorted({*more, *(target.field for target in targets)} & FIELDS.keys()) or ["event_id"]

    @property
    def rows(self) -> sql.Composable:
        """The statement's parameters are the arrays that `pack` returns."""
        kinds = {field: FIELDS[field][0] for field in self.fields}
        kinds |= {"column_texts": "jsonb"} if self._with_text else {}
        names = list(map(sql.Identifier, kinds))
        arrays = [
            f"${n}::{'bytea' if kind == 'bytea' else 'text'}[]" for n, kind in enumerate(kinds.values(), 1)
        ]
        casts = [name + compose(f"::{kind}") for name, kind in zip(names, kinds.values(), strict=True)]
        return part("sent", arrays=commas(map(compose, arrays)), names=commas(names), sources=commas(casts))

    def pack(self, events: list[Received]) -> list[Packed]:
        packed = [FIELDS[field][1](events) for field in self.fields]
        return [*packed, encoded_texts(list(map(self._column_texts, events)))] if self._with_text else packed

    def _column_texts(self, event: Received) -> bytes | None:
        texts: dict[int, object] = {}
        for target in self._with_text:
            whole = event.typed_key if target.field == "aggregate_id" else event.typed
            if whole is None:
                continue
            if self._array and target.field == "item":
                if isinstance(items := value_at(whole, self._array.path), list):
                    texts[target.number] = list(map(target.column_text, items))
            elif (text := target.column_text(whole)) is not None:
                texts[target.number] = text
        return values.dumps(texts) if texts else None


class BatchStatement:
    """A statement over a batch, which returns one row."""

    def __init__(self, query: sql.Composable, sent: SentEvents) -> None:
        self._query, self.sent, self.prepacker = query.as_bytes(), sent, Prepacker(sent.pack)

    def run(self, conn: Connection, events: list[Received]) -> tuple[Any, ...]:
        return psycopg.RawCursor(conn).execute(self._query, self.prepacker.take(events)).fetchall()[0]


class TargetTable:
    """A table that an upsert writes. Raises ConfigError if its columns and their sources do not fit."""

    def __init__(
        self,
        conn: Connection,
        table: Table,
        sources: Mapping[str, ColumnSource],
        setting: str,
        *,
        typed_fields: frozenset[str],
        first_number: int = 0,
        also_given: Iterable[str] = (),
    ) -> None:
        self.table = table
        self.targets = [
            Target(table.column(name, setting), source, number, typed_fields)
            for number, (name, source) in enumerate(sources.items(), first_number)
        ]
        for target in self.targets:
            target.check(f"{setting}.{target.column.name}")
        self._defaults: dict[str, str | None] = dict(conn.run(QUERIES["defaults"], oid=table.oid))
        self._setting, self._given = setting, {*sources, *also_given}

    def require_every_source(self) -> None:
        for column in self.table.columns.values():
            if not (column.nullable or column.has_default or column.name in self._given):
                raise ConfigError(
                    f"{column.name!r} is NOT NULL with no default.",
                    setting=self._setting,
                    fix="Give it a source.",
                )

    def given_or_default(self, target: Target) -> sql.Composable:
        expression = verbatim(self._defaults[target.column.name] or "NULL")
        return given_or(target, compose("({value})::{type}", value=expression, type=target.column.type_sql))


def given_or(target: Target, otherwise: sql.Composable) -> sql.Composable:
    return part("given_or", has=target.has, name=target.name, otherwise=otherwise)


def typed_columns(
    targets: Sequence[Target], schema: sql.Identifier, required: Sequence[Target] = ()
) -> sql.Composable:
    """Each target's value, and whether the event gives it."""
    given = {t: sql.Literal(True) if t in required else t.value for t in targets}
    typed = [part("typed", typed=t.typed(schema), name=t.name, value=given[t], has=t.has) for t in targets]
    return commas(typed or [sql.NULL])


def same_key(keys: Iterable[Target]) -> sql.Composable:
    return all_of([compose("t.{column} = i.{name}", column=t.column.identifier, name=t.name) for t in keys])


def all_of(tests: Sequence[sql.Composable]) -> sql.Composable:
    return sql.SQL(" AND ").join(tests) if tests else sql.SQL("true")
