"""Settings and argument types that the commands share."""

from collections.abc import Callable, Mapping
from typing import Any

import click

from relay import config
from relay.config import Settings
from relay.config.values import parse_duration
from relay.runtime.logs import configure_logging

_CHOSEN_OUTBOX = "relay.outbox"
_EVERY_OUTBOX = "*"


def load_settings(
    flags: Mapping[tuple[str, ...], object] | None = None, *, sink: str | None = None
) -> Settings:
    """Loads the settings and sets up logging. `flags` maps a setting's key to the command's flag value for it."""
    given = click.get_current_context().find_root().params
    shared: dict[tuple[str, ...], object] = {
        ("database", "url"): given["database_url"],
        ("kafka", "brokers"): given["brokers"],
        ("log", "level"): given["log_level"],
    }
    settings = config.load(given["config"], {**shared, **(flags or {})}, sink=sink)
    configure_logging(settings)
    return settings.choosing(click.get_current_context().meta.get(_CHOSEN_OUTBOX))


def _choose_outbox(context: click.Context, _option: object, name: str | None) -> bool:
    """Narrows the settings that the command then loads. Returns whether --outbox was given."""
    if name is not None and name != _EVERY_OUTBOX:
        context.meta[_CHOSEN_OUTBOX] = name.encode(errors="replace").decode()
    return name is not None


outbox_option = click.option(
    "--outbox",
    metavar="NAME",
    expose_value=False,
    callback=_choose_outbox,
    help="Only this one of outbox.tables: SCHEMA.TABLE, or just its schema.",
)


def outbox_side_option(help: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """--outbox for a command in which it also works as a flag: the outboxes, and not the sinks."""
    return click.option(
        "--outbox",
        is_flag=False,
        flag_value=_EVERY_OUTBOX,
        metavar="[NAME]",
        callback=_choose_outbox,
        help=help,
    )


class DurationType(click.ParamType[float]):
    """An argument such as 30s or 5m, converted to seconds."""

    name = "duration"

    def convert(self, value: object, param: click.Parameter | None, ctx: click.Context | None) -> float:
        try:
            return parse_duration(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)
