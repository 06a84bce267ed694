"""Keeps the relay's log lines short in a test's output."""

from collections.abc import Iterator
from contextlib import contextmanager

import structlog


@contextmanager
def plain_logs() -> Iterator[None]:
    """Left to itself, structlog takes seconds over a traceback, and shows every local variable in it."""
    if structlog.is_configured():
        yield
        return
    renderer = structlog.dev.ConsoleRenderer(colors=False, exception_formatter=structlog.dev.plain_traceback)
    structlog.configure([structlog.processors.add_log_level, renderer])
    try:
        yield
    finally:
        structlog.reset_defaults()
