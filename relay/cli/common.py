"""Settings and argument types that the commands share."""

from collections.abc import Mapping

import click

from relay import config
from relay.config import Settings
from relay.config.values import parse_duration
from relay.runtime.logs import configure_logging

_CHOSEN_OUTBOX = "relay.outbox"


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


def choose_outbox(context: click.Context, _option: object, name: str | None) -> str | None:
    """The callback of --outbox. It narrows the settings that the command then loads."""
    if name:
        context.meta[_CHOSEN_OUTBOX] = name.encode(errors="replace").decode()
    return name


outbox_option = click.option(
    "--outbox",
    metavar="NAME",
    expose_value=False,
    callback=choose_outbox,
    help="Only this one of outbox.tables: SCHEMA.TABLE, or just its schema.",
)


class DurationType(click.ParamType[float]):
    """An argument such as 30s or 5m, converted to seconds."""

    name = "duration"

    def convert(self, value: object, param: click.Parameter | None, ctx: click.Context | None) -> float:
        try:
            return parse_duration(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)
