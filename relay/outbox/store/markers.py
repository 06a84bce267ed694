"""How a table says that a row is published."""

from psycopg import sql

from relay.config import OutboxSettings
from relay.errors import ConfigError
from relay.postgres.catalog import Column, Table
from relay.postgres.queries import commas, compose, fragment

_NOW = {
    "timestamp with time zone": "zoned_now",
    "timestamp without time zone": "local_now",
    "date": "local_now",
    "bigint": "epoch_now",
}


def now_as(column: Column, settings: OutboxSettings) -> sql.Composable | None:
    if column.type not in _NOW:
        return None
    return fragment("outbox/mapping", _NOW[column.type], zone=sql.Literal(settings.time_zone))


def _means_null(value: str, column: Column) -> bool:
    """Whether a setting's value stands for NULL. Any letter case does, unless the column could hold "NULL" as text."""
    return (value if column.category in "SE" or column.is_json else value.lower()) == "null"


class Marker:
    """The columns that tell an unpublished row from a published one.

    `pending` maps a column to the values of an unpublished row, among which None stands for NULL. `published` maps
    a column to what a mark writes there.
    """

    def __init__(self, table: Table, settings: OutboxSettings, published_at: Column | None) -> None:
        self._time_zone = settings.time_zone
        self.pending: dict[Column, list[str | None]] = {}
        for name, values in settings.pending.items():
            column = table.column(name, "outbox.pending")
            self.pending[column] = [None if _means_null(value, column) else value for value in values]
        self.published: dict[Column, sql.Composable] = {}
        if published_at:
            self._imply_from(published_at, settings)
        for name, value in settings.published.items():
            column = table.column(name, "outbox.published")
            now = now_as(column, settings) if value.lower() == "now" else None
            self.published[column] = now or sql.Literal(value)
        if any(not values for values in self.pending.values()):
            raise ConfigError("give each column at least one value.", setting="outbox.pending")
        if settings.after_publish == "mark":
            self._check_that_marks_stick(table, settings)

    def _imply_from(self, column: Column, settings: OutboxSettings) -> None:
        pending: list[str | None]
        if column.type == "boolean":
            pending, self.published[column] = ["false", None], sql.Literal("true")
        elif column.type in ("smallint", "integer"):
            pending, self.published[column] = ["0", None], sql.Literal("1")
        elif now := now_as(column, settings):
            pending, self.published[column] = ["0", None] if column.is_integer else [None], now
        elif settings.pending:
            return
        else:
            raise ConfigError(
                f"{column.name!r} is of type {column.type}, so say which values it takes: "
                f'[outbox.pending] {column.name} = "PENDING" and [outbox.published] {column.name} = '
                '"SENT".',
                setting="outbox.columns.published_at",
            )
        if not settings.pending:
            self.pending[column] = pending

    def _check_that_marks_stick(self, table: Table, settings: OutboxSettings) -> None:
        if not self.pending:
            raise ConfigError(
                f"{table} has no column published_at.",
                fix="Name its marker as outbox.columns.published_at, or in [outbox.pending] and "
                '[outbox.published], or set outbox.after_publish = "delete".',
                see_doctor="`relay doctor` proposes a mapping.",
            )
        changed = [column for column in self.pending if column in self.published]
        if all(settings.published.get(column.name, ...) in self.pending[column] for column in changed):
            raise ConfigError(
                "outbox.published would leave a row pending, so it would be sent for ever.",
                setting="outbox.published",
                fix=f"Give {next(iter(self.pending)).name!r} a value there that outbox.pending does not "
                "list.",
            )

    def is_pending(self, *alias: str) -> sql.Composable:
        tests = []
        for column, values in self.pending.items():
            name = sql.Identifier(*alias, column.name)
            options = [
                compose(
                    "{name} IS NULL" if value is None else "{name} = {value}",
                    name=name,
                    value=sql.Literal(value),
                )
                for value in values
            ]
            tests.append(compose("({options})", options=sql.SQL(" OR ").join(options)))
        return sql.SQL(" AND ").join(tests) if tests else sql.SQL("true")

    def is_published(self) -> sql.Composable:
        """The test for a published row, over the alias `o`.

        A row with a status such as FAILED is neither this nor pending.
        """
        tests: list[sql.Composable] = [
            compose(
                "{column} = {value}" if isinstance(value, sql.Literal) else "{column} IS NOT NULL",
                column=sql.Identifier("o", column.name),
                value=value,
            )
            for column, value in self.published.items()
            if column in self.pending
        ]
        if not tests:
            return sql.SQL("false")
        parts = {"marked": sql.SQL(" AND ").join(tests), "pending": self.is_pending("o")}
        return fragment("outbox/mapping", "is_published", **parts)

    def published_at(self, created_at: sql.Composable) -> sql.Composable | None:
        """Over the alias `o`: the time that the mark stores, if it stores one."""
        column = next((c for c, value in self.published.items() if not isinstance(value, sql.Literal)), None)
        if column is None:
            return None
        value: sql.Composable = sql.Identifier("o", column.name)
        if column.is_integer:
            # An earlier publisher may have stored seconds or a flag here, which would read as 1970.
            time = fragment("outbox/mapping", "epoch_time", value=value)
            return compose("greatest({time}, {created_at})", time=time, created_at=created_at)
        if column.type == "date":
            value = compose("({value} + time '23:59:59')", value=value)
        kind = "zoned_time" if column.type == "timestamp with time zone" else "local_time"
        return fragment("outbox/mapping", kind, value=value, zone=sql.Literal(self._time_zone))

    def typed_values(self) -> list[sql.Composable]:
        """Each value cast to its column's type, which fails for one that the column cannot take."""
        pending = [(column, sql.Literal(v)) for column, values in self.pending.items() for v in values]
        return [
            compose("({value})::{type}", value=value, type=column.type_sql)
            for column, value in (*pending, *self.published.items())
        ]

    def mark(self) -> sql.Composable:
        return _assignments(self.published)

    def unmark(self) -> sql.Composable:
        cleared = {column: sql.Literal(None) for column in self.published if column.nullable}
        return _assignments(
            {**cleared, **{column: sql.Literal(values[0]) for column, values in self.pending.items()}}
        )


def _assignments(values: dict[Column, sql.Composable]) -> sql.Composable:
    return commas(
        [compose("{name} = {value}", name=c.identifier, value=value) for c, value in values.items()]
    )
