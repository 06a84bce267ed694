"""Turns the settings and a real table into the SQL expressions that the publisher reads it with."""

import re
from dataclasses import dataclass

import psycopg
from psycopg import sql

from relay.config import OutboxSettings, Settings
from relay.config.values import TOPIC_RULE, is_legal_topic
from relay.errors import ConfigError
from relay.errors.text import describe
from relay.outbox.store.column_types import check_payload, check_topic_part, check_types
from relay.outbox.store.markers import Marker
from relay.postgres.catalog import Column, Table, require_table
from relay.postgres.connection import Connection
from relay.postgres.migrations import schema_of
from relay.postgres.queries import Queries, commas, compose, fragment
from relay.postgres.rights import Right

# Part of the lane index and of the stored floors: it can never change.
LANES = 32
ORDER_COLUMN = "relay_seq"

_REQUIRED = {
    "event_id": "the column with each event's unique id",
    "aggregate_id": 'the column that keys events, or to "" if they have no key',
    "payload": "the column with each event's content",
}
_TIMES = {
    "timestamp with time zone": "zoned_time",
    "timestamp without time zone": "local_time",
    "bigint": "epoch_time",
    "numeric": "epoch_time",
}
_ZONE_FORM = 'Write a name, such as "UTC" or "Europe/Berlin".'
_NO_TEXT = sql.SQL("NULL::text")


def _part(name: str, /, **fragments: sql.Composable) -> sql.Composed:
    return fragment("outbox/mapping", name, **fragments)


def _stored_bytes(text: sql.Composable) -> sql.Composable:
    """Text as bytea in the database's encoding. Converting could fail on a byte with no equivalent in UTF-8."""
    return _part("bytes", value=text, encoding=sql.Literal("SQL_ASCII"))


@dataclass(frozen=True)
class Sequence:
    """The sequence that fills an outbox's order column."""

    oid: int
    name: str
    cache: int
    increment: int
    readable: bool
    schema_and_name: list[str]

    @property
    def right_to_read(self) -> Right:
        schema, name = self.schema_and_name
        return Right(schema, name, "SELECT", is_sequence=True)

    @property
    def carries_floor(self) -> bool:
        return self.cache == 1 and self.increment == 1 and self.readable


class Mapping:
    """Which of a table's columns is what, as SQL expressions over the alias `o`.

    Raises ConfigError, with the fix, if the table does not fit the settings.
    """

    def __init__(
        self, table: Table, settings: OutboxSettings, schema: sql.Identifier, encoding: str = "UTF8"
    ) -> None:
        self.table, self.settings, self._schema = table, settings, schema
        self.name = f"{table.schema}.{table.name}"
        if re.match(r"[A-Za-z ]*[+-]?\d[\d:]*$", settings.time_zone):
            raise ConfigError(
                f"PostgreSQL would read {settings.time_zone!r} with the opposite sign.",
                setting="outbox.time_zone",
                fix=_ZONE_FORM,
            )
        self._encoding = encoding
        self._read: set[Column] = set()
        self.columns = self._resolve_columns()
        self.marker = Marker(table, settings, self.columns.get("published_at"))
        self.created_at = self._created_at()
        if "id" not in self.columns or not self.columns["id"].is_integer:
            raise self._no_order_column()
        for ours, meaning in _REQUIRED.items():
            if ours not in self.columns and (ours != "aggregate_id" or settings.columns.aggregate_id):
                names = ", ".join(table.columns)
                raise ConfigError(
                    f"{table} has no column {ours}.",
                    fix=f"Set outbox.columns.{ours} to {meaning}. It has: {names}.",
                    see_doctor="`relay doctor` proposes a mapping.",
                )
        check_types(table, settings, self.columns)
        check_payload(table, self.columns["payload"], self.marker.is_pending("o"))
        self.order = self._order("o")
        self.lane = self._lane("o")
        self.pending = self.marker.is_pending("o")
        self.topic = self._topic()
        self.aggregate_id = self._key_text("o")
        self.hold = _part("hold", topic=_stored_bytes(self.topic), key=self._key_bytes(), order=self.order)
        self.fields = self._fields()
        self.weight = self._weight()

    def text(self, ours: str) -> sql.Composable:
        return self._text(self.columns[ours]) if ours in self.columns else _NO_TEXT

    @property
    def index_definition(self) -> sql.Composable:
        return _part("lane_index", lane=self._lane(), order=self._order(), pending=self.marker.is_pending())

    def find_sequence(self, conn: Connection) -> Sequence | None:
        query = Queries("outbox/mapping")["sequence"]
        found = conn.run(query, oid=self.table.oid, column=self.columns["id"].name).fetchone()
        return Sequence(*found) if found else None

    def check_values(self, conn: Connection) -> None:
        """Raises ConfigError for what only the server can judge, before an index is built on it."""
        values = commas([sql.NULL, *self.marker.typed_values()])
        try:
            conn.execute(_part("check_values", zone=sql.Literal(self.settings.time_zone), values=values))
        except psycopg.errors.InvalidParameterValue as error:
            raise ConfigError(f"{describe(error)}.", setting="outbox.time_zone", fix=_ZONE_FORM) from None
        except psycopg.DataError as error:
            raise ConfigError(f"outbox.pending or outbox.published: {describe(error)}") from None
        if key := self.columns.get("aggregate_id"):
            try:
                conn.execute(_part("check_hashable", type=compose("text") if key.is_json else key.type_sql))
            except psycopg.errors.UndefinedFunction:
                raise ConfigError(
                    f"PostgreSQL cannot hash the type {key.type}.",
                    setting="outbox.columns.aggregate_id",
                    fix="Name another column.",
                ) from None

    def adding_order(self) -> str:
        """The SQL that gives the table an order column without rewriting it."""
        sequence = self.table.sequence_for(ORDER_COLUMN)
        names = {"sequence": sequence, "sequence_name": sql.Literal(sequence.as_string())}
        add = _part("add_order_column", table=self.table.identifier, **names)
        return f"{add.as_string()};\n{self.numbering(ORDER_COLUMN)}"

    def numbering(self, column: str) -> str:
        """The SQL that gives pending rows without an order value one, oldest first."""
        age = _part("text", value=_NO_TEXT) if "created_at" not in self.columns else self.created_at
        parts = {"table": self.table.identifier, "column": sql.Identifier(column), "age": age}
        return _part("number_rows", pending=self.marker.is_pending("o"), **parts).as_string() + ";"

    def _resolve_columns(self) -> dict[str, Column]:
        """Finds the table's column for each of the relay's. Only one left at its default name may be absent."""
        names = self.settings.columns
        return {
            ours: self.table.column(name, f"outbox.columns.{ours}")
            for ours, name in names
            if name and (ours in names.model_fields_set or name in self.table.columns)
        }

    def _no_order_column(self) -> ConfigError:
        is_time = "id" in self.columns and self.columns["id"].category == "D"
        cause = f"{self.table} needs an integer column that grows with each insert, to publish in order."
        cause += " A time will not do: now() ties within a transaction." * is_time
        if ORDER_COLUMN in self.table.columns:
            return ConfigError(cause, fix=f'Set outbox.columns.id = "{ORDER_COLUMN}".')
        fix = (
            "If it has one, name it as outbox.columns.id. Otherwise run this as the table's owner, "
            f'which does not rewrite it, and set outbox.columns.id = "{ORDER_COLUMN}":'
        )
        return ConfigError(cause, fix=fix, sql=self.adding_order())

    def _text(self, column: Column, alias: tuple[str, ...] = ("o",)) -> sql.Composable:
        self._read.add(column)
        return _part("text", value=sql.Identifier(*alias, column.name))

    def _bytes(self, text: sql.Composable) -> sql.Composable:
        encoding = "SQL_ASCII" if self._encoding == "SQL_ASCII" else "UTF8"
        return _part("bytes", value=text, encoding=sql.Literal(encoding))

    def _sent(self, value: Column | sql.Composable | None) -> sql.Composable:
        """An expression for a value that goes to Kafka. It is text or bytea; the publisher reads both as bytes."""
        if isinstance(value, Column) and value.type == "bytea":
            self._read.add(value)
            return sql.Identifier("o", value.name)
        text = self._text(value) if isinstance(value, Column) else value or _NO_TEXT
        # An SQL_ASCII database can hold text that the server would refuse to send as UTF-8.
        return self._bytes(text) if self._encoding == "SQL_ASCII" else text

    def _order(self, *alias: str) -> sql.Composable:
        return _part("order", column=sql.Identifier(*alias, self.columns["id"].name))

    def _key_text(self, *alias: str) -> sql.Composable:
        column, path = self.columns.get("aggregate_id"), self.settings.key_path
        if not path:
            return self._text(column, alias) if column else _NO_TEXT
        if column is None or not (column.is_json or column.category == "S"):
            raise ConfigError(
                "outbox.key_path is a path in outbox.columns.aggregate_id: name a column that holds JSON there.",
                setting="outbox.key_path",
            )
        self._read.add(column)
        value: sql.Composable = sql.Identifier(*alias, column.name)
        steps, readable = sql.Literal(path.split(".")), _part("readable_json", value=value)
        if not column.is_json:
            return _part("text_json_path", schema=self._schema, value=readable, path=steps)
        return _part(
            "json_path", value=readable + sql.SQL("::json") if column.type == "json" else value, path=steps
        )

    def _key_bytes(self) -> sql.Composable:
        column = self.columns.get("aggregate_id")
        return self._sent(column) if column and column.type == "bytea" else _stored_bytes(self.aggregate_id)

    def _lane(self, *alias: str) -> sql.Composable:
        column = self.columns.get("aggregate_id")
        if column is None:
            return sql.SQL("0::bigint")
        if (
            column.category == "S"
            or column.is_json
            or column.is_integer
            or column.type in ("uuid", "numeric")
        ):
            hashed = _part("text_hash", value=self._key_text(*alias))
        else:
            hashed = _part("value_hash", value=sql.Identifier(*alias, column.name))
        return _part("lane", hash=hashed, last_lane=sql.Literal(LANES - 1))

    def _topic(self) -> sql.Composable:
        template = self.settings.topic
        own = self.columns.get("topic")
        pieces = re.split(r"\{([^{}]*)\}", template)
        if not self.settings.topic_map and not is_legal_topic("x".join(pieces[::2])):
            raise ConfigError(
                f"{template!r} is not allowed: {TOPIC_RULE}, and {{column}} fields.", setting="outbox.topic"
            )
        if own and "topic" not in self.settings.model_fields_set and "aggregate_type" not in self.columns:
            return compose("coalesce({own}, '')", own=self._text(own))
        parts: list[sql.Composable] = [sql.Literal(piece) for piece in pieces]
        setting = f"outbox.topic = {template!r}"
        as_it_is = not (own or self.settings.topic_map)
        parts[1::2] = [self._topic_field(name, setting, as_it_is=as_it_is) for name in pieces[1::2]]
        topic: sql.Composable = compose("({parts})::text", parts=sql.SQL(" || ").join(parts))
        if self.settings.topic_map:
            cases = []
            for value, name in self.settings.topic_map.items():
                if not is_legal_topic(name):
                    raise ConfigError(f"{name!r} is not allowed: {TOPIC_RULE}.", setting="outbox.topic_map")
                cases.append(
                    compose("WHEN {value} THEN {name}", value=sql.Literal(value), name=sql.Literal(name))
                )
            topic = compose(
                "CASE {topic} {cases} ELSE {topic} END", topic=topic, cases=sql.SQL(" ").join(cases)
            )
        return compose("coalesce(nullif({own}, ''), {topic}, '')", own=self.text("topic"), topic=topic)

    def _topic_field(self, name: str, setting: str, *, as_it_is: bool) -> sql.Composable:
        """A column that is called schema comes before the table's schema."""
        if name == "schema" and name not in self.table.columns:
            if not (self.settings.topic_map or is_legal_topic(self.table.schema)):
                raise ConfigError(
                    f"the schema {self.table.schema!r} cannot be part of a topic: {TOPIC_RULE}.",
                    setting="outbox.topic",
                    fix="Give its topics other names in outbox.topic_map.",
                )
            return sql.Literal(self.table.schema)
        field = self.columns.get(name) or self.table.column(name, setting)
        check_topic_part(field, setting, as_it_is=as_it_is)
        return self._text(field)

    def _created_at(self) -> sql.Composable:
        column = self.columns.get("created_at")
        if column is None:
            return sql.SQL("NULL::timestamptz")
        if column.type not in _TIMES:
            raise ConfigError(
                f"{column.name!r} is of type {column.type}.",
                setting="outbox.columns.created_at",
                fix='Name a timestamp, or a bigint of epoch milliseconds, or set it to "".',
            )
        zone = sql.Literal(self.settings.time_zone)
        return _part(_TIMES[column.type], value=sql.Identifier("o", column.name), zone=zone)

    def _fields(self) -> dict[str, sql.Composable]:
        """The expressions for the fields of a `Row` from its topic on, in their order."""
        key = self.aggregate_id if self.settings.key_path else self.columns.get("aggregate_id")
        single = [
            self.table.column(name, "outbox.header_columns") for name in self.settings.header_columns.values()
        ]
        values = commas([self._sent(c) if c.type == "bytea" else self._bytes(self._text(c)) for c in single])
        return {
            "topic": self._sent(self.topic),
            "key": self._sent(key),
            "event_id": self._sent(self.text("event_id")),
            "event_type": self._sent(self.text("event_type")),
            "aggregate_type": self._sent(self.text("aggregate_type")),
            "occurred_at": _part("rfc3339", value=self.created_at),
            "epoch": compose("date_part('epoch', {time})", time=self.created_at),
            "payload": self._sent(self.columns["payload"]),
            "headers": self._sent(self.columns.get("headers")),
            "header_values": compose("ARRAY[{values}]", values=values)
            if single
            else sql.SQL("NULL::bytea[]"),
        }

    def _weight(self) -> sql.Composable:
        """Estimates a row's size in bytes, without reading any value from TOAST storage."""
        weights = [
            _part(
                "stored_weight" if column.is_json else "text_weight", value=sql.Identifier("o", column.name)
            )
            for column in sorted(self._read, key=lambda column: column.name)
            if column.is_json or column.category == "S" or column.type == "bytea"
        ]
        return sql.SQL(" + ").join(weights) if weights else sql.Literal(0)


def map_outbox(conn: Connection, settings: Settings) -> Mapping:
    if settings.outbox.is_many:
        raise ConfigError(
            "this works on one outbox.", setting="outbox.tables", fix="Give it settings with outbox.table."
        )
    fix = (
        "Correct the name." if describes_own_table(settings) else "Correct the name, or run `relay migrate`."
    )
    table = require_table(conn, settings.outbox.table, "outbox.table", fix)
    encoding = conn.info.parameter_status("server_encoding") or "UTF8"
    return Mapping(table, settings.outbox, schema_of(settings.database), encoding)


def describes_own_table(settings: Settings) -> bool:
    outbox = settings.outbox
    return bool(
        outbox.columns.model_fields_set or outbox.pending or outbox.published or outbox.header_columns
    )
