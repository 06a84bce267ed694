"""Prints results as text, tables or JSON. Text from events is never read as markup or as escape codes."""

import json
import sys
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import NoReturn

import click
from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from relay.errors import EXIT_ATTENTION
from relay.runtime.logs import printable

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
execute_option = click.option(
    "--execute", is_flag=True, help="Do it. Without this, only show what would happen."
)

# Piped output is not wrapped, so that ids and commands stay whole for grep and for pasting.
_UNBOUNDED = 10_000


def console() -> Console:
    return Console(
        markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else _UNBOUNDED
    )


def say(text: str) -> None:
    click.echo(printable(text))


def one_line(text: str) -> str:
    """Escapes unprintable characters, so that an event's text cannot fake a line of output or reverse one."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say_json(value: object) -> None:
    click.echo(
        json.dumps(value, indent=2, default=lambda v: v.isoformat() if isinstance(v, datetime) else str(v))
    )


def say_preview() -> None:
    say("This was a preview. Add --execute to do it.")


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None) -> Table:
    heading = Text(printable(title), style="bold") if title else None
    made = Table(box=box.SIMPLE_HEAD, title=heading, title_justify="left", pad_edge=False, show_edge=False)
    for name in headings:
        made.add_column(name, overflow="fold")
    for row in rows:
        made.add_row(*(Text(printable(_cell(value))) for value in row))
    return made


def say_table(headings: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None) -> None:
    console().print(table(headings, rows, title))


def _cell(value: object) -> str:
    if isinstance(value, datetime):
        return value.isoformat(" ", "seconds")
    return "" if value is None else str(value)


def span(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f}{unit}"
    return f"{seconds:.0f}s"


def progress() -> Progress:
    """A progress bar on stderr, shown only on a terminal."""
    return Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty())


def exit_for_attention() -> NoReturn:
    raise click.exceptions.Exit(EXIT_ATTENTION)
