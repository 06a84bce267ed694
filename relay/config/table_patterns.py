"""The patterns of `outbox.tables`: table names as in SQL, in which * stands for any characters."""

import re
import string
from typing import NamedTuple

_PIECE = r'"(?:[^"\0]|"")++"|[^\0\s."%\\?^+,()\[\]{}|\x27]'
_PATTERN = re.compile(rf"(?:((?:{_PIECE})+)\.)?((?:{_PIECE})+)")
_FOLDED = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
_LONGEST = 300


class TablePattern(NamedTuple):
    """One pattern, without SQL's quotes. One that has no schema is for the tables on the search path."""

    schema: str | None
    table: str

    @classmethod
    def parse(cls, text: str) -> "TablePattern":
        if len(text) > _LONGEST or not (found := _PATTERN.fullmatch(text.strip())):
            raise ValueError(
                f"write {text[:_LONGEST]!r} as SCHEMA.TABLE, with * for any characters, as in tenant_*.outbox. It is "
                "not a regular expression, and names with capitals or spaces need double quotes, as in SQL"
            )
        return cls(found[1] and _unquoted(found[1]), _unquoted(found[2]))


def _unquoted(name: str) -> str:
    pieces: list[str] = re.findall(_PIECE, name)
    return "".join(p[1:-1].replace('""', '"') if p[0] == '"' else p.translate(_FOLDED) for p in pieces)


def as_like(name: str) -> str:
    """A part of a pattern, for SQL's LIKE."""
    return re.sub(r"[\\%_]", r"\\\g<0>", name).replace("*", "%")
