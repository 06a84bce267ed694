"""Errors, sorted by the reaction that they need."""

from collections.abc import Iterator

import psycopg

from relay.secrets import redact

EXIT_FAILURE = 1
EXIT_ATTENTION = 3
EXIT_CONFIG = 78

_LONGEST_DESCRIPTION = 2000

# SQLSTATE classes and codes that say nothing about the event in hand.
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
    "XX",  # corruption
)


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
    """Looks through the wrappers that ORMs and handlers put around an error."""
    for cause in _causes(error):
        if isinstance(cause, Unavailable):
            return True
        if isinstance(cause, psycopg.Error):
            if cause.sqlstate is None:
                return isinstance(cause, psycopg.OperationalError)
            return cause.sqlstate.startswith(_OUTAGE_STATES)
    return False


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
        parts = (error.diag.message_primary, error.diag.message_detail, error.diag.message_hint)
        text = redact(" ".join(filter(None, parts))) + f" (SQLSTATE {error.sqlstate})"
    else:
        text = f"{type(error).__name__}: {redact(_message(error))}"
    line = " ".join(text.split())[:_LONGEST_DESCRIPTION]
    return line.replace("\0", "\\x00").encode(errors="backslashreplace").decode()


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:  # a handler's own class
        return "(no message)"
