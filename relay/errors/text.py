"""Turns an error into text that is safe to store, print and log."""

import re

import psycopg

from relay.errors import BadEvent, KafkaUnavailable, RegistryUnavailable, RelayError
from relay.errors.secrets import redact

_LONGEST_DESCRIPTION = 2000

_ROW_DATA = re.compile(
    r"\s*(?:DETAIL:|CONTEXT:|\[SQL:).*?(?=( \(SQLSTATE \w{5}\)( \(at \S+\))?)?\s*\Z)", re.DOTALL
)
_REFUSED_VALUE = re.compile(
    r"SQLSTATE 22(?!023)|psycopg\.(errors\.Invalid(Text|Datetime)|errors\.\w+(OutOfRange|Overflow))"
)
# From the first quote to the code that ends the text: a long value is cut, and has no closing quote.
_QUOTED_VALUE = re.compile(r'".*(?= \(SQLSTATE \w{5}\))|".*', re.DOTALL)
# Errors that quote only names: of a constraint, a right, a column, a function, a table or a topic.
_QUOTES_NAMES = re.compile(
    r"""SQLSTATE (23...|42501|42703|42883|42P01)\)|\A['"].*['"] is not a legal topic: a topic name has """
)
# From an opening quote to the last quote, or to the end of a text that was cut short.
_ANY_QUOTED = re.compile(
    r"""(?<!\w)(['"])(?:.*['"](?!\w)|.*?(?= \(SQLSTATE \w{5}\)| \(at \S+\)\Z|\Z))""", re.DOTALL
)


def describe(error: BaseException) -> str:
    """An error as one line of bounded length, without secrets, that PostgreSQL can always store."""
    if isinstance(error, RelayError | BadEvent | KafkaUnavailable | RegistryUnavailable):
        text = str(error)
    elif isinstance(error, psycopg.Error) and error.diag.message_primary:
        detail = error.diag.message_detail and f"DETAIL: {error.diag.message_detail}"
        parts = (error.diag.message_primary, error.diag.message_hint, detail)
        text = (
            redact(" ".join(filter(None, parts)))[: _LONGEST_DESCRIPTION - 20]
            + f" (SQLSTATE {error.sqlstate})"
        )
    else:
        text = f"{type(error).__name__}: {redact(_message(error))}"
    return storable(" ".join(text.split())[:_LONGEST_DESCRIPTION])


def storable(text: str) -> str:
    """The text without what PostgreSQL refuses: NUL, and lone surrogates."""
    return text.replace("\0", "\\x00").encode(errors="backslashreplace").decode()


def one_line(text: str) -> str:
    """Escapes unprintable characters, so that an event's text cannot fake a line of output or reverse one."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def without_row_data(text: str) -> str:
    """Removes row data from an error's text, for a log. PostgreSQL's errors quote rows and refused values."""
    text = _ROW_DATA.sub("", text)
    return _QUOTED_VALUE.sub('"..."', text) if _REFUSED_VALUE.search(text) else text


def without_values(text: str) -> str:
    """Removes whatever an event's error quotes, for a log. A handler or a function may quote any of its payload."""
    return text if _QUOTES_NAMES.search(text) else _ANY_QUOTED.sub(r"\1...\1", text)


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:  # a handler's own class
        return "(no message)"
