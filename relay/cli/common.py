"""Settings and argument types that the commands share."""

from collections.abc import Mapping

import click

from relay import config
from relay.config import Settings
from relay.config.values import parse_duration
from relay.runtime.logs import configure_logging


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
    return settings


class DurationType(click.ParamType[float]):
    """An argument such as 30s or 5m, converted to seconds."""

    name = "duration"

    def convert(self, value: object, param: click.Parameter | None, ctx: click.Context | None) -> float:
        try:
            return parse_duration(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)
