"""Classifies PostgreSQL's errors: caused by the event, by an outage, or possibly by either."""

from collections.abc import Iterator

import psycopg

from relay.errors import Unavailable

# SQLSTATE classes and codes that usually mean an outage, whatever the event.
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
# These may come from one event or from an outage. Only trying other events can tell.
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
# PostgreSQL's C functions that report a row refused by a policy or by RAISE, whatever the SQLSTATE.
_REFUSING_FUNCTIONS = ("ExecWithCheckOptions", "exec_stmt_raise")


def is_outage(error: BaseException) -> bool:
    """Whether an error of this kind is usually an outage, for code that has no other event to try."""
    return _is_among(error, _OUTAGE_STATES)


def is_about_data(error: BaseException) -> bool:
    """Whether an error is the event's without a doubt: a value or constraint was refused, or a handler raised."""
    return not _is_among(error, _DOUBTFUL_STATES)


def is_temporary(error: BaseException) -> bool:
    """Whether an event that fails this way, while others succeed, should wait rather than be parked."""
    return not _is_refusal(error) and _is_among(error, _TEMPORARY_STATES)


def is_disk_full(error: BaseException) -> bool:
    """Whether this is an outage even though other events succeed, as those do whose pages still have room."""
    return not _is_refusal(error) and sqlstate_of(error) == psycopg.errors.DiskFull.sqlstate


def sqlstate_of(error: BaseException) -> str | None:
    cause = _root_of(error)
    return cause.sqlstate if isinstance(cause, psycopg.Error) else None


def _is_refusal(error: BaseException) -> bool:
    cause = _root_of(error)
    return isinstance(cause, psycopg.Error) and cause.diag.source_function in _REFUSING_FUNCTIONS


def _is_among(error: BaseException, states: tuple[str, ...]) -> bool:
    """Whether the error has one of these SQLSTATEs. `Unavailable` and a failed connection always match."""
    cause = _root_of(error)
    if isinstance(cause, psycopg.Error) and cause.sqlstate:
        return cause.sqlstate.startswith(states)
    return isinstance(cause, Unavailable | psycopg.OperationalError)


def _root_of(error: BaseException) -> BaseException | None:
    """The database error or `Unavailable` behind the wrappers that ORMs and handlers put around it."""
    return next((cause for cause in causes_of(error) if isinstance(cause, Unavailable | psycopg.Error)), None)


def causes_of(error: BaseException | None) -> Iterator[BaseException]:
    seen: set[int] = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__
