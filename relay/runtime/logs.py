"""Sets up structured logging, which leaves out secrets and row data."""

import logging
import os
import re
import sys
import traceback

import structlog
from structlog.typing import EventDict, WrappedLogger

from relay.config import Settings
from relay.errors.secrets import redact
from relay.errors.text import without_row_data, without_values

_ERROR_FIELDS = ("error", "detail", "what")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def configure_logging(settings: Settings) -> None:
    as_text = settings.log.format == "text" or (settings.log.format == "auto" and sys.stderr.isatty())
    colors = sys.stderr.isatty() and not os.environ.get("NO_COLOR")
    rendering = (
        [_escape_controls, structlog.dev.ConsoleRenderer(colors=colors)]
        if as_text
        else [structlog.processors.JSONRenderer()]
    )
    shared = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        _format_exception,
        _leave_out_row_data,
    ]
    level = logging.getLevelNamesMapping()[settings.log.level.upper()]
    structlog.configure(
        processors=[*shared, *rendering],  # type: ignore[list-item]
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )
    # Handlers and libraries that use the standard library's logging get the same form.
    handler = logging.StreamHandler(sys.stderr)
    last = [structlog.stdlib.ProcessorFormatter.remove_processors_meta, *rendering]
    first = [structlog.stdlib.add_logger_name, *shared]
    handler.setFormatter(structlog.stdlib.ProcessorFormatter(processors=last, foreign_pre_chain=first))  # type: ignore[arg-type]
    logging.basicConfig(level=level, handlers=[handler], force=True)
    logging.captureWarnings(True)


def _format_exception(_logger: WrappedLogger, _method: str, entry: EventDict) -> EventDict:
    """Adds the traceback, without local variables, which can hold secrets and payloads."""
    info = entry.pop("exc_info", None)
    error = sys.exception() if info is True else info[1] if isinstance(info, tuple) else info
    if isinstance(error, BaseException):
        entry["exception"] = redact("".join(map(without_row_data, traceback.format_exception(error))))
    return {key: value for key, value in entry.items() if value is not None}


def _leave_out_row_data(_logger: WrappedLogger, _method: str, entry: EventDict) -> EventDict:
    """Removes row data from logged errors; the database keeps the whole text with the event.

    An error that ends the daemon is left whole, because it is about the settings.
    """
    for key in _ERROR_FIELDS if "exit_code" not in entry else ():
        if isinstance(entry.get(key), str):
            text = without_row_data(entry[key])
            entry[key] = without_values(text) if "event_id" in entry else text
    return entry


def _escape_controls(_logger: WrappedLogger, _method: str, entry: EventDict) -> EventDict:
    return {key: printable(value) if isinstance(value, str) else value for key, value in entry.items()}


def printable(text: str) -> str:
    """Escapes control characters, so that text from events cannot control a terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
