"""PostgreSQL's input for a value of a schema's type, in a column that the value's JSON would fill wrongly."""

from decimal import Decimal
from typing import Any, Literal

from relay.formats import values
from relay.formats.values import Logical
from relay.postgres.catalog import Column

Kind = Literal["number", "text", "bytes", "hstore", "other"]

ABSENT: Any = object()

_KINDS: dict[str, Kind] = {
    **dict.fromkeys(
        ("smallint", "integer", "bigint", "numeric", "real", "double precision", "money"), "number"
    ),
    **dict.fromkeys(("text", "character varying", "bpchar", "json", "jsonb"), "text"),
    "bytea": "bytes",
}


def kind_of(column: Column) -> Kind:
    """Of the column, or of its elements if it is an array."""
    if column.type.endswith(".hstore"):
        return "hstore"
    return "text" if column.category == "S" else _KINDS.get(column.type.removesuffix("[]"), "other")


def value_at(value: Any, path: list[str]) -> Any:
    """As PostgreSQL's #> finds it, or ABSENT."""
    for step in path:
        if isinstance(value, dict):
            value = value.get(step, ABSENT)
        elif isinstance(value, list) and step.isascii() and step.removeprefix("-").isdecimal():
            value = value[int(step)] if -len(value) <= int(step) < len(value) else ABSENT
        else:
            return ABSENT
    return value


def scalar_text(value: Any, kind: Kind) -> str | None:
    """None if the payload's JSON is right for such a column."""
    if kind == "hstore":
        pairs = values.loads(value.text) if isinstance(value, Logical) and value.text else value
        return (
            ",".join(f"{_quoted(k)}=>{_quoted(v)}" for k, v in pairs.items())
            if isinstance(pairs, dict)
            else None
        )
    if isinstance(value, Logical):
        if kind == "number":
            return None if value.number is None else str(value.number)
        return value.text if kind == "text" else value.other
    if isinstance(value, Decimal) and kind != "text":
        return f"{value:f}"
    return f"\\x{value.hex()}" if isinstance(value, bytes) and kind == "bytes" else None


def array_text(value: Any, kind: Kind) -> str | None:
    """Likewise for an array column."""
    if not isinstance(value, list):
        return None
    texts = [(array_text if isinstance(item, list) else scalar_text)(item, kind) for item in value]
    if all(text is None for text in texts):
        return None
    return "{" + ",".join(map(_element, value, texts)) + "}"


def _element(item: Any, text: str | None) -> str:
    if isinstance(item, list):
        return text or "{" + ",".join(_element(each, None) for each in item) + "}"
    return _quoted(item if text is None else text)


def _quoted(value: Any) -> str:
    text = values.text_of(value)
    return "NULL" if text is None else '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'
