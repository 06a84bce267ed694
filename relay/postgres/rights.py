"""The privileges that a role needs, as data that `relay doctor` compares with the ones that it has."""

from collections.abc import Iterator
from typing import NamedTuple

ALL = "SELECT INSERT UPDATE DELETE"


class Right(NamedTuple):
    """One privilege on a table, a column or a sequence."""

    schema: str
    name: str
    privilege: str
    column: str | None = None
    is_sequence: bool = False


def rights_on(schema: str, tables: dict[str, str]) -> Iterator[Right]:
    """`tables` gives each table's privileges, separated by spaces."""
    for name, privileges in tables.items():
        for privilege in privileges.split():
            yield Right(schema, name, privilege)
