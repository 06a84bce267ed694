"""Judges a column by the values in a sample of its table's rows. No value is ever shown."""

import re

import psycopg
from psycopg import sql

from relay.config import limits
from relay.config.values import is_legal_topic
from relay.postgres.catalog import Column, Table, last_pages
from relay.postgres.connection import Connection
from relay.postgres.queries import Queries

_EPOCH_MILLISECONDS = range(10**11, 10**14)  # the years 1973 to 5138


class TableSample:
    """A table's first and last rows, to test guesses about its columns. With no readable rows, every guess passes."""

    def __init__(self, conn: Connection, table: Table) -> None:
        self._conn, self._table = conn, table
        self._last_pages = last_pages(conn, table)
        self._values: dict[Column, list[str | None]] = {}

    def objection(self, ours: str, column: Column) -> str | None:
        """Why `column` cannot serve as the relay's column `ours`, as a phrase that follows "it". None if it can."""
        values = self._read(column)
        filled = [value for value in values if value]
        if ours == "topic":  # Like the headers, it may be empty until a row needs it.
            return None if all(map(is_legal_topic, filled)) else "has values that are not topic names"
        if ours == "headers":
            are_objects = all(re.match(r"\s*(\{|null$)", value) for value in filled)
            return None if are_objects else "has values that are not JSON objects"
        if self.is_empty(column):
            return "is empty in every sampled row"
        if ours in ("event_id", "aggregate_id") and any(len(v) > limits.ID_BYTES for v in filled):
            return f"has values of more than {limits.ID_BYTES:,} bytes"
        if ours == "event_id" and len(filled) < len(values):
            return "is empty in some rows"
        if ours == "event_id" and len(set(filled)) < len(filled):
            return "has the same value in several rows"
        is_epoch = ours == "created_at" and column.is_integer
        if is_epoch and filled and not any(int(value) in _EPOCH_MILLISECONDS for value in filled):
            return "does not hold epoch milliseconds"
        return None

    def is_empty(self, column: Column) -> bool:
        values = self._read(column)
        return bool(values) and not any(values)

    def has_gaps(self, column: Column) -> bool:
        return not all(self._read(column))

    def names_topics(self, column: Column) -> bool:
        return all(is_legal_topic(value) for value in self._read(column) if value)

    def is_flag(self, column: Column) -> bool:
        return set(self._read(column)) <= {None, "0", "1", "false", "true"}

    def names_large_objects(self, column: Column) -> bool:
        """Whether the column holds large objects' OIDs. Hibernate's @Lob writes them to text columns too."""
        if column.type == "oid":
            return True
        filled = [value for value in self._read(column) if value]
        are_numbers = all(re.fullmatch("[0-9]{1,10}", value) and int(value) < 2**32 for value in filled)
        if not (filled and are_numbers and (column.category == "S" or column.is_integer)):
            return False
        return bool(self._conn.value(self._queries(column)["any_large_object"], numbers=filled))

    def _read(self, column: Column) -> list[str | None]:
        if column not in self._values:
            try:
                rows = self._conn.run(self._queries(column)["values"], start=self._last_pages).fetchall()
            except (psycopg.errors.InsufficientPrivilege, psycopg.errors.QueryCanceled, psycopg.DataError):
                rows = []
            self._values[column] = [value for (value,) in rows]
        return self._values[column]

    def _queries(self, column: Column) -> Queries:
        return Queries(
            "ops/proposal",
            table=self._table.identifier,
            column=column.identifier,
            length=sql.Literal(limits.ID_BYTES + 1),
        )
