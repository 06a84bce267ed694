"""Options for the commands that read several databases (--with) or a time range (--since, --until)."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path

import click

from relay import config
from relay.cli.common import load_settings
from relay.cli.output import say, say_json
from relay.config import Settings
from relay.config.values import parse_retention
from relay.ops.database import RelayDatabase
from relay.ops.outbox_failures import OutboxFailures
from relay.ops.unreachable import Unreachable
from relay.outbox.store.tables import find_outboxes

with_option = click.option(
    "--with",
    "others",
    multiple=True,
    metavar="FILE|URL",
    help="Another database: its settings file, or its URL if it has none. May be repeated.",
)

_URL_VARIABLE = "RELAY_DATABASE_URL"


def text(value: str) -> str:
    """An argument type that refuses text which is not valid UTF-8. click reports the error as a usage error."""
    return value.encode().decode()


def command_prefix() -> list[str]:
    """How a suggested command begins, so that it has this one's settings."""
    context = click.get_current_context().find_root()
    flagged = context.get_parameter_source("config") == click.core.ParameterSource.COMMANDLINE
    return ["relay", "--config", str(context.params["config"])] if flagged else ["relay"]


def main_database(*, no_timeout: bool = False) -> RelayDatabase:
    return RelayDatabase(load_settings(), command_prefix(), no_timeout=no_timeout)


@contextmanager
def all_databases(others: Sequence[str]) -> Iterator[list[RelayDatabase]]:
    """Yields the command's own database, then those of --with. Its own is left out if it has no URL and others do."""
    main = main_database(no_timeout=True)
    own = main.settings.database
    databases = [main] if own.url or own.url_file or not others else []
    databases += map(_other_database, others)
    if chosen := main.settings.chosen_outbox:  # the tenants' settings may have come by --with
        meant = next((db for db in databases if db.settings.outbox.tables), databases[0])
        for db in databases:
            db.settings = db.settings.choosing(chosen if db is meant else None)
    names = [db.name for db in databases]
    for number, db in enumerate(databases, 1):
        if names.count(db.name) > 1:
            db.name += f" ({number})"
    with ExitStack() as stack:
        yield [stack.enter_context(closing(db)) for db in databases]


def on_each_outbox(db: RelayDatabase, work: Callable[[RelayDatabase], object], *, as_json: bool) -> None:
    """`work` prints its text, and returns its JSON or None. Under `outbox.tables` the JSON is a list of those."""
    if not db.settings.outbox.is_many:
        if db.settings.chosen_outbox:
            find_outboxes(db.conn, db.settings)  # raises if that is another one
        result = work(db)
        if as_json:
            say_json(result)
        return
    failures = OutboxFailures()
    results: list[object] = []
    for tenant in db.tenants:
        with failures.noting(tenant.table.name, db.conn):
            results += filter(None, [work(tenant)])
    if as_json:
        say_json(results)
    elif not (results or failures.errors):
        say(f"There is nothing to do in the {len(db.tenants):,} outbox(es) of {db.settings.outbox.label}.")
    failures.raise_if_any(len(db.tenants))


def _other_database(source: str) -> RelayDatabase:
    # The variables describe the command's own database. Only Kafka is shared.
    shared = {name: value for name, value in os.environ.items() if name.startswith("RELAY_KAFKA_")}
    brokers = click.get_current_context().find_root().params["brokers"]
    flags: dict[tuple[str, ...], object] = {("kafka", "brokers"): brokers}
    if "://" in source or "password=" in source:
        settings = config.load(None, {**flags, ("database", "url"): source}, environment=shared)
        return RelayDatabase(
            settings, ["env", "-u", "RELAY_CONFIG", f"{_URL_VARIABLE}=ITS_URL", "relay"], no_timeout=True
        )
    unset = ["env", "-u", _URL_VARIABLE] if os.environ.get(_URL_VARIABLE) else []
    settings = config.load(Path(source), flags, environment=shared)
    return RelayDatabase(settings, [*unset, "relay", "--config", source], no_timeout=True)


def kafka_settings(databases: Sequence[RelayDatabase]) -> Settings:
    return next((db.settings for db in databases if db.settings.kafka.brokers), databases[0].settings)


def say_unreachable(unreached: Sequence[Unreachable]) -> None:
    for missed in unreached:
        say(f"Could not reach {missed.server}: {missed.error}")


class MomentType(click.ParamType[datetime]):
    """An argument that is an ISO 8601 time, or an age such as 2h."""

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
