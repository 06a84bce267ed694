"""Options for the commands that look at several databases, or at a stretch of time."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path

import click

from relay import config
from relay.cli.common import load_settings
from relay.cli.output import say
from relay.config import Settings
from relay.config.values import parse_retention
from relay.maintenance.site import Site, Unreached

with_option = click.option(
    "--with",
    "others",
    multiple=True,
    metavar="FILE|URL",
    help="Another database: its settings file, or its URL if it has none. May be repeated.",
)

_URL_VARIABLE = "RELAY_DATABASE_URL"


def text(value: str) -> str:
    """The type of an argument that goes to the database. UnicodeError is a ValueError, and so a usage error."""
    return value.encode().decode()


def main_site(*, patient: bool = False) -> Site:
    context = click.get_current_context().find_root()
    flagged = context.get_parameter_source("config") == click.core.ParameterSource.COMMANDLINE
    prefix = ["relay", "--config", str(context.params["config"])] if flagged else ["relay"]
    return Site(load_settings(), prefix, patient=patient)


@contextmanager
def all_sites(others: Sequence[str]) -> Iterator[list[Site]]:
    """The command's own database first, unless it has none and there are others."""
    main = main_site(patient=True)
    own = main.settings.database
    sites = [main] if own.url or own.url_file or not others else []
    sites += map(_other_site, others)
    names = [site.name for site in sites]
    for number, site in enumerate(sites, 1):
        if names.count(site.name) > 1:
            site.name += f" ({number})"
    with ExitStack() as stack:
        yield [stack.enter_context(closing(site)) for site in sites]


def _other_site(source: str) -> Site:
    # The variables describe the command's own database. Only Kafka is shared.
    shared = {name: value for name, value in os.environ.items() if name.startswith("RELAY_KAFKA_")}
    brokers = click.get_current_context().find_root().params["brokers"]
    flags: dict[tuple[str, ...], object] = {("kafka", "brokers"): brokers}
    if "://" in source or "password=" in source:
        settings = config.load(None, {**flags, ("database", "url"): source}, environment=shared)
        return Site(
            settings, ["env", "-u", "RELAY_CONFIG", f"{_URL_VARIABLE}=ITS_URL", "relay"], patient=True
        )
    unset = ["env", "-u", _URL_VARIABLE] if os.environ.get(_URL_VARIABLE) else []
    settings = config.load(Path(source), flags, environment=shared)
    return Site(settings, [*unset, "relay", "--config", source], patient=True)


def kafka_settings(sites: Sequence[Site]) -> Settings:
    return next((site.settings for site in sites if site.settings.kafka.brokers), sites[0].settings)


def say_unreached(unreached: Sequence[Unreached]) -> None:
    for missed in unreached:
        say(f"Could not reach {missed.server}: {missed.error}")


class MomentType(click.ParamType[datetime]):
    name = "time"

    def convert(self, value: object, param: click.Parameter | None, ctx: click.Context | None) -> datetime:
        text = str(value)
        try:
            try:
                return datetime.now(UTC) - timedelta(seconds=parse_retention(text))
            except ValueError:
                moment = datetime.fromisoformat(text)
                moment = moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
                return min(max(moment, _EARLIEST), _LATEST)
        except (ValueError, OverflowError):
            self.fail("write a time, such as 2026-03-01T09:30Z, or an age, such as 2h", param, ctx)


_EARLIEST, _LATEST = datetime(1000, 1, 1, tzinfo=UTC), datetime(9000, 1, 1, tzinfo=UTC)

since_option = click.option(
    "--since",
    type=MomentType(),
    help="From this time (ISO 8601; UTC unless it has a zone) or age, such as 2h.",
)
until_option = click.option("--until", type=MomentType(), help="Up to this time or age, not including it.")


def require_span(since: datetime | None, until: datetime | None) -> None:
    if since and until and since >= until:
        raise click.UsageError("--since must be earlier than --until.")
