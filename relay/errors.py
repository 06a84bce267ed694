"""Errors, sorted by the reaction that they need."""

import re
from collections.abc import Iterator

import psycopg

from relay.secrets import redact

EXIT_FAILURE = 1
EXIT_ATTENTION = 3
EXIT_CONFIG = 78

_LONGEST_DESCRIPTION = 2000

# SQLSTATE classes and codes that usually say nothing about the event in hand.
_OUTAGE_STATES = (
    "08",  # connection
    "25006",  # read-only server
    "25P03",  # idle in transaction for too long
    "25P04",  # transaction timeout
    "28",  # authorisation
    "3D",  # no such database
    "3F",  # no such schema
    "40",  # deadlock, serialisation
    "42501",  # missing right
    "42P01",  # missing table
    "53",  # disk, memory, connections
    "55006",  # object in use
    "55P03",  # lock timeout
    "57",  # shutdown, statement timeout
    "58",  # I/O
    "HV",  # foreign servers
    "XX",  # corruption
)
# Any of these may be one event's or everyone's, so trying other events has to decide.
_DOUBTFUL_STATES = (*_OUTAGE_STATES, "0A", "38", "39", "42", "55", "72", "F0")
# Among those, the ones that pass without a change to the event: a server, a lock, space, a right or a table.
_TEMPORARY_STATES = (
    "08",
    "25006",
    "28",
    "3D",
    "3F",
    "42501",
    "42703",
    "42883",
    "42P01",
    "53",
    "55P03",
    "58",
    "HV",
)
# Where in PostgreSQL a policy or a function refuses one row, whatever the code.
_REFUSING_FUNCTIONS = ("ExecWithCheckOptions", "exec_stmt_raise")

_ROW_DATA = re.compile(
    r"\s*(?:DETAIL:|CONTEXT:|\[SQL:).*?(?=( \(SQLSTATE \w{5}\)( \(at \S+\))?)?\s*\Z)", re.DOTALL
)
_REFUSED_VALUE = re.compile(
    r"SQLSTATE 22(?!023)|psycopg\.(errors\.Invalid(Text|Datetime)|errors\.\w+(OutOfRange|Overflow))"
)
# From the first quote to the code that ends the text: a long value is cut, and has no closing quote.
_QUOTED_VALUE = re.compile(r'".*(?= \(SQLSTATE \w{5}\))|".*', re.DOTALL)


class RelayError(Exception):
    """Ends the command. The message names the cause and the fix."""

    exit_code = EXIT_FAILURE


class ConfigError(RelayError):
    """Ends the command at start. Once a daemon has worked, it waits the same error out as an outage."""

    exit_code = EXIT_CONFIG


class Refusal(RelayError):
    """Bad configuration that shows only while running, and that waiting cannot mend."""

    exit_code = EXIT_CONFIG


class Unavailable(Exception):
    """Something that the work needs is down. No event is blamed: the work is tried again later."""


class KafkaUnavailable(Unavailable):
    pass


class BadEvent(Exception):
    """The event in hand cannot be carried, and is to be parked."""


def is_outage(error: BaseException) -> bool:
    """Whether an error of this kind is usually an outage, for code that has no other event to try."""
    return _is_among(error, _OUTAGE_STATES)


def is_about_data(error: BaseException) -> bool:
    """Whether an error is the event's without a doubt: a value or constraint was refused, or a handler raised."""
    return not _is_among(error, _DOUBTFUL_STATES)


def is_temporary(error: BaseException) -> bool:
    """Whether an event that fails this way, while others succeed, should wait rather than be parked."""
    cause = _root_of(error)
    refused = isinstance(cause, psycopg.Error) and cause.diag.source_function in _REFUSING_FUNCTIONS
    return not refused and _is_among(error, _TEMPORARY_STATES)


def sqlstate_of(error: BaseException) -> str | None:
    cause = _root_of(error)
    return cause.sqlstate if isinstance(cause, psycopg.Error) else None


def _is_among(error: BaseException, states: tuple[str, ...]) -> bool:
    """`Unavailable` and a connection that failed are among any."""
    cause = _root_of(error)
    if isinstance(cause, psycopg.Error) and cause.sqlstate:
        return cause.sqlstate.startswith(states)
    return isinstance(cause, Unavailable | psycopg.OperationalError)


def _root_of(error: BaseException) -> BaseException | None:
    """Looks through the wrappers that ORMs and handlers put around an error."""
    return next((cause for cause in _causes(error) if isinstance(cause, Unavailable | psycopg.Error)), None)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen: set[int] = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__


def describe(error: BaseException) -> str:
    """One bounded line without secrets, which PostgreSQL can always store."""
    if isinstance(error, RelayError | BadEvent | KafkaUnavailable):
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
    line = " ".join(text.split())[:_LONGEST_DESCRIPTION]
    return line.replace("\0", "\\x00").encode(errors="backslashreplace").decode()


def without_row_data(text: str) -> str:
    """An error's text for a log. PostgreSQL quotes whole rows in an error's detail, and a value that it refuses."""
    text = _ROW_DATA.sub("", text)
    return _QUOTED_VALUE.sub('"..."', text) if _REFUSED_VALUE.search(text) else text


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:  # a handler's own class
        return "(no message)"
