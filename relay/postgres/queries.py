"""Named queries from sql/.

A file holds queries that each start with a `-- name: NAME` line. `{fragment}` stands for SQL composed with
psycopg.sql, and `%(parameter)s` for a value.
"""

import re
import sys
from collections.abc import Iterable
from functools import cache
from importlib.resources import files

from psycopg import sql

SQL_DIRECTORY = files("relay") / "sql"


@cache
def _templates(file: str) -> dict[str, str]:
    _, *parts = re.split(r"^-- name: (\w+)\n", (SQL_DIRECTORY / f"{file}.sql").read_text("utf-8"), flags=re.M)
    bodies = (re.sub(r"^ *--.*\n", "", body, flags=re.M).strip().removesuffix(";") for body in parts[1::2])
    return dict(zip(parts[::2], bodies, strict=True))


def compose(template: str, **fragments: sql.Composable) -> sql.Composed:
    """Fills in a template of the project's own SQL. User text must go in through `fragments`."""
    return sql.SQL(template).format(**fragments)


def verbatim(text: str) -> sql.Composable:
    """Wraps SQL that the server itself wrote, such as a type's name or a column's default."""
    return sql.SQL(text)


def fragment(file: str, name: str, /, **fragments: sql.Composable) -> sql.Composed:
    """A piece of a query, or a whole statement without parameters."""
    return compose(_templates(file)[name], **fragments)


def commas(parts: Iterable[sql.Composable]) -> sql.Composed:
    return sql.SQL(", ").join(parts)


class Queries:
    """One file's queries with their fragments filled in, for `Connection.run`."""

    def __init__(self, file: str, /, **fragments: sql.Composable) -> None:
        self._file = file
        # A percent sign in a user's name or value must not read as a parameter.
        # Interned, since hundreds of outboxes have mostly the same ones.
        self._fragments = {
            name: sys.intern(part.as_string().replace("%", "%%")) for name, part in fragments.items()
        }
        self._rendered: dict[str, bytes] = {}

    def without(self, fragment: str) -> "Queries":
        """The same queries with one fragment left empty."""
        other = Queries(self._file)
        other._fragments = self._fragments | {fragment: ""}
        return other

    def of_file(self, file: str) -> "Queries":
        """Another file's queries, with the same fragments."""
        other = Queries(file)
        other._fragments = self._fragments
        return other

    def __getitem__(self, name: str) -> bytes:
        if name not in self._rendered:
            self._rendered[name] = _templates(self._file)[name].format(**self._fragments).encode()
        return self._rendered[name]
