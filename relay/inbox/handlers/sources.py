"""Where each column of a read model gets its value, as SQL over a batch of events."""

from collections.abc import Callable
from dataclasses import dataclass

from psycopg import sql
from pydantic_core import to_json

from relay.errors import ConfigError
from relay.formats import Format
from relay.inbox.consumer.records import Received
from relay.postgres.arrays import Packed, byteas, encoded_texts, texts
from relay.postgres.catalog import Column
from relay.postgres.queries import commas, compose, fragment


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
    "payload": ("jsonb", lambda events: encoded_texts([e.raw for e in events])),
    "headers": ("jsonb", lambda events: encoded_texts([to_json(e.headers) for e in events])),
    "raw": ("bytea", lambda events: byteas([e.raw for e in events])),
    "tombstone": ("boolean", lambda events: encoded_texts([b"t" if e.raw is None else b"f" for e in events])),
}
_SOURCES = [*(name for name in FIELDS if name != "tombstone"), "now"]


def part(name: str, /, **fragments: sql.Composable) -> sql.Composable:
    return fragment("inbox/upsert", name, **fragments)


def check_source(source: str, setting: str, wire_format: Format) -> None:
    field, _, path = source.partition(".")
    if source not in _SOURCES and not (field in ("payload", "header") and path):
        known = ", ".join([*_SOURCES, "payload.PATH", "header.NAME"])
        raise ConfigError(f"{source!r} is not a source.", setting=setting, fix=f"There are: {known}.")
    if not wire_format.is_json and field == "payload":
        raise ConfigError(
            f'format = "{wire_format.name}" has no payload to read.', setting=setting, fix="Use raw."
        )


def sent_events(fields: list[str]) -> sql.Composable:
    """A batch as rows. The statement's parameters are the arrays of `fields`, in this order."""
    names = [sql.Identifier(field) for field in fields]
    kinds = [FIELDS[field][0] for field in fields]
    arrays = [f"${n}::{'bytea' if kind == 'bytea' else 'text'}[]" for n, kind in enumerate(kinds, 1)]
    casts = [name + compose(f"::{kind}") for name, kind in zip(names, kinds, strict=True)]
    return part("sent", arrays=commas(map(compose, arrays)), names=commas(names), sources=commas(casts))


@dataclass(frozen=True)
class Target:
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
        """SQL for the value, which is NULL if the event lacks it. A null in the payload stays JSON's null."""
        _, _, path = self.source.partition(".")
        if self.source == "now":
            return sql.SQL("now()")
        if not path:
            return sql.Identifier(self.field)
        if self._is_member:
            return part("member", object=sql.Identifier(self.field), name=sql.Literal(path))
        steps = path.split(".")
        *parents, whole = (part("path", path=sql.Literal(steps[: n + 1])) for n in range(len(steps)))
        nulls = [part("if_null", value=parent) for parent in parents]
        return compose("coalesce({values})", values=commas([whole, *nulls])) if parents else whole

    @property
    def scalar(self) -> sql.Composable:
        """SQL for the value as a scalar, which is NULL for JSON's null too."""
        if self._is_member:
            name = sql.Literal(self.source.partition(".")[2])
            return part("scalar_member", object=sql.Identifier(self.field), name=name)
        return part("scalar_of", value=self.value) if self._kind == "jsonb" else self.value

    @property
    def typed(self) -> sql.Composable:
        """SQL for the value, cast to the column's type."""
        column, kind = self.column, self._kind
        if column.is_json and kind != "bytea":
            json = self.value if kind == "jsonb" else compose("to_jsonb({value})", value=self.value)
            return part("json_of", value=json, type=column.type_sql)
        if kind == "jsonb" and column.category == "A":
            return part("array_of", value=self.value, type=column.type_sql)
        value = self.scalar
        if kind == "bytea" and column.type != "bytea":
            value = part("text_of", value=value)  # a plain cast would give hex
        if column.type == "timestamp without time zone":
            value = part("utc_of", value=value)  # a plain cast would drop the offset
        return compose("{value}::{type}", value=value, type=column.rounding_type_sql)

    @property
    def _is_member(self) -> bool:
        """Whether the source is one top-level member, which `->` reads more cheaply than a path."""
        _, _, path = self.source.partition(".")
        return path.isidentifier() or (bool(path) and self.field == "headers")

    @property
    def _kind(self) -> str | None:
        return FIELDS[self.field][0] if self.field in FIELDS else None
