"""Where each column of a read model gets its value, as SQL over a batch of events."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from psycopg import sql
from pydantic_core import to_json

from relay.config import ColumnSource
from relay.errors import ConfigError
from relay.formats import Format, values
from relay.inbox.consumer.records import Received
from relay.inbox.handlers.column_text import Kind, array_text, kind_of, scalar_text, value_at
from relay.postgres.arrays import Packed, byteas, encoded_texts, texts
from relay.postgres.catalog import Column
from relay.postgres.queries import commas, compose, fragment

_MICROSECONDS = {"s": 1_000_000, "ms": 1000, "us": 1}


def _optional(value: object) -> str | None:
    return None if value is None else str(value)


# Each field of an event: its type in SQL, and how a batch's values are sent.
FIELDS: dict[str, tuple[str, Callable[[list[Received]], Packed]]] = {
    "event_id": ("text", lambda events: texts([e.id for e in events])),
    "event_type": ("text", lambda events: texts([e.type for e in events])),
    "aggregate_type": ("text", lambda events: texts([e.aggregate_type for e in events])),
    "aggregate_id": ("text", lambda events: texts([e.aggregate_id for e in events])),
    "sequence": ("text", lambda events: texts([_optional(e.sequence) for e in events])),
    "occurred_at": ("text", lambda events: texts([_optional(e.occurred_at) for e in events])),
    "topic": ("text", lambda events: texts([e.topic for e in events])),
    "partition": ("text", lambda events: texts([str(e.partition) for e in events])),
    "offset": ("text", lambda events: texts([str(e.offset) for e in events])),
    "payload": ("jsonb", lambda events: encoded_texts([e.as_json or e.raw for e in events])),
    "headers": ("jsonb", lambda events: encoded_texts([to_json(e.headers) for e in events])),
    "raw": ("bytea", lambda events: byteas([e.raw for e in events])),
    "tombstone": ("boolean", lambda events: encoded_texts([b"t" if e.raw is None else b"f" for e in events])),
}
_SOURCES = [*(name for name in FIELDS if name != "tombstone"), "now"]


def part(name: str, /, **fragments: sql.Composable) -> sql.Composable:
    return fragment("inbox/upsert", name, **fragments)


def check_source(source: ColumnSource, setting: str, wire_format: Format, *, of_child: bool = False) -> None:
    field, _, path = source.name.partition(".")
    whole = [*_SOURCES, *(["item", "index"] * of_child)]
    with_path = {"payload": "PATH", "header": "NAME"} | ({"item": "PATH"} if of_child else {})
    if source.value is None and source.name not in whole and not (field in with_path and path):
        known = ", ".join([*whole, *map(".".join, with_path.items()), '{ value = "..." }'])
        raise ConfigError(f"{source.name!r} is not a source.", setting=setting, fix=f"There are: {known}.")
    if not wire_format.is_json and field == "payload":
        raise ConfigError(
            f'format = "{wire_format.name}" has no payload to read.', setting=setting, fix="Use raw."
        )
    if source.epoch and field in ("now", "occurred_at", "headers", "raw"):
        raise ConfigError(f"{field} is not a number.", setting=setting, fix="Leave out `epoch`.")


@dataclass(frozen=True)
class Target:
    """A column of the read model and where its value comes from. `typed_fields` can have types from a schema."""

    column: Column
    source: ColumnSource
    number: int
    typed_fields: frozenset[str] = frozenset()

    def check(self, setting: str) -> None:
        if self.source.epoch and self.column.category != "D":
            raise ConfigError(
                f"`epoch` makes a time, and the column is of type {self.column.type}.",
                setting=setting,
                fix="Leave it out: a number fits a number column as it is.",
            )

    @property
    def name(self) -> sql.Identifier:
        return sql.Identifier(f"c{self.number}")

    @property
    def has(self) -> sql.Identifier:
        return sql.Identifier(f"has{self.number}")

    @cached_property
    def field(self) -> str:
        """Empty for a constant."""
        return "headers" if self.source.name.startswith("header.") else self.source.name.partition(".")[0]

    @cached_property
    def path(self) -> list[str]:
        return self.source.name.split(".")[1:]

    @property
    def value(self) -> sql.Composable:
        """SQL for the value, which is NULL if the event lacks it. A null in the payload stays JSON's null."""
        if self.source.value is not None:
            return sql.Literal(self.source.value)
        if self.field == "now":
            return sql.SQL("now()")
        whole = sql.Identifier(self.field)
        if not self.path:
            return whole
        if self._member:
            return part("member", object=whole, name=sql.Literal(self._member))
        steps = [self.path[: n + 1] for n in range(len(self.path))]
        *parents, last = (part("path", object=whole, path=sql.Literal(path)) for path in steps)
        nulls = [part("if_null", value=parent) for parent in parents]
        return compose("coalesce({values})", values=commas([last, *nulls])) if parents else last

    @property
    def scalar(self) -> sql.Composable:
        """SQL for the value as a scalar, which is NULL for JSON's null too."""
        if self._member:
            return part("scalar_member", object=sql.Identifier(self.field), name=sql.Literal(self._member))
        return part("scalar_of", value=self.value) if self._type == "jsonb" else self.value

    def typed(self, schema: sql.Identifier) -> sql.Composable:
        """SQL for the value, cast to the column's type."""
        column = self.column
        text = part(
            "item_text" if self.field == "item" else "column_text", number=sql.Literal(str(self.number))
        )
        if self.source.epoch:
            count = (
                compose("coalesce({text}, {value})", text=text, value=self.scalar)
                if self.needs_text
                else self.scalar
            )
            unit = sql.Literal(_MICROSECONDS[self.source.epoch])
            return part("epoch_of", count=count, unit=unit, type=column.rounding_type_sql)
        if self.needs_text:
            return part("text_or", text=text, type=column.rounding_type_sql, otherwise=self._cast(schema))
        return self._cast(schema)

    def _cast(self, schema: sql.Identifier) -> sql.Composable:
        column, kind = self.column, self._type
        if column.is_json and kind != "bytea" and self.source.value is None:
            json = self.value if kind == "jsonb" else compose("to_jsonb({value})", value=self.value)
            return part("json_of", value=json, type=column.type_sql)
        if kind == "jsonb" and column.category == "A":
            name = "json_array_of" if column.type in ("json[]", "jsonb[]") else "array_of"
            return part(name, schema=schema, value=self.value, type=column.type_sql)
        value = self.scalar
        if kind == "bytea" and column.type != "bytea":
            value = part("text_of", value=value)  # a plain cast would give hex
        if column.type == "timestamp without time zone":
            value = part("utc_of", value=value)  # a plain cast would drop the offset
        if kind == "jsonb" and column.category == "V":
            value = part("bit_of", value=value)
        return compose("{value}::{type}", value=value, type=column.rounding_type_sql)

    @property
    def needs_text(self) -> bool:
        """Whether the value can have a type from a schema, and so comes with its `column_text`."""
        return self.field in self.typed_fields and not (self.field == "aggregate_id" and self._kind == "text")

    def column_text(self, whole: Any) -> str | None:
        """`whole` is the decoded payload, item or key. Returns None if the usual cast is right."""
        if self.field == "aggregate_id":
            return scalar_text(values.only_member(whole), self._kind) or values.key_text(whole)
        text_of = array_text if self.column.category == "A" else scalar_text
        return text_of(value_at(whole, self.path), self._kind)

    @cached_property
    def _kind(self) -> Kind:
        return "number" if self.source.epoch else kind_of(self.column)

    @property
    def _member(self) -> str | None:
        """Set if the source is one top-level member, which `->` reads more cheaply than a path."""
        name = ".".join(self.path)
        return name if name.isidentifier() or (name and self.field == "headers") else None

    @property
    def _type(self) -> str | None:
        return "jsonb" if self.field == "item" else FIELDS[self.field][0] if self.field in FIELDS else None
