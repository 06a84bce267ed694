"""`relay publish`, `relay sink` and `relay run`: build a daemon's services and run them."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import click
import structlog

from relay.cli.common import DurationType, load_settings
from relay.config import Settings
from relay.errors import ConfigError, RelayError, Unavailable
from relay.inbox.service import SinkService
from relay.kafka.cluster import Cluster
from relay.maintenance.publishing import publishing_services
from relay.maintenance.retention import retention_services
from relay.maintenance.schemas import schema_services
from relay.postgres.credentials import connection_parameters
from relay.runtime.loop import Service
from relay.runtime.supervisor import Supervisor
from relay.saga.service import SagaService

log = structlog.get_logger()

_LISTEN = ("http", "listen")


def _daemon_options(command: Callable[..., Any]) -> Callable[..., Any]:
    options = [
        click.option("--drain", is_flag=True, help="Work until nothing more can move, then exit."),
        click.option(
            "--timeout", type=DurationType(), help="Give up the drain after this long, such as 90s."
        ),
        click.option("--listen", metavar="HOST:PORT", help='Sets http.listen; "off" for none.'),
    ]
    for option in reversed(options):
        command = option(command)
    return command


@click.command()
@_daemon_options
def publish(drain: bool, timeout: float | None, listen: str | None) -> None:
    """Publish the outbox to Kafka."""
    _serve(load_settings({_LISTEN: listen}), publishes=True, sinks=[], drain=drain, timeout=timeout)


@click.command()
@click.argument("name")
@click.option(
    "--topic",
    "topics",
    multiple=True,
    help="A topic to read, or a pattern such as 'outbox.event.*'; may be repeated.",
)
@_daemon_options
def sink(name: str, topics: tuple[str, ...], drain: bool, timeout: float | None, listen: str | None) -> None:
    """Apply Kafka's events to the database, once each.

    NAME is the sink's identity for dedup, and its consumer group unless the settings name another.
    """
    settings = load_settings(
        {_LISTEN: listen, ("sinks", name, "topics"): ",".join(topics) or None}, sink=name
    )
    _serve(settings, publishes=False, sinks=[name], drain=drain, timeout=timeout)


@click.command()
@_daemon_options
def run(drain: bool, timeout: float | None, listen: str | None) -> None:
    """Run the publisher and every configured sink in one process."""
    settings = load_settings({_LISTEN: listen})
    _serve(
        settings, publishes=settings.outbox.enabled, sinks=list(settings.sinks), drain=drain, timeout=timeout
    )


def _serve(
    settings: Settings, *, publishes: bool, sinks: list[str], drain: bool, timeout: float | None
) -> NoReturn:
    if timeout is not None and not drain:
        raise click.UsageError("--timeout bounds --drain. Give both.")
    try:
        if not settings.database.password_command:
            connection_parameters(settings.database)
        cluster = Cluster(settings)
        with suppress(Unavailable):  # a token source that is down is waited out
            cluster.check_properties()
        services: list[Service] = publishing_services(settings, cluster, drain=drain) if publishes else []
        for name in sinks:
            services.append(
                (SagaService if settings.sinks[name].sagas else SinkService)(settings, name, cluster)
            )
        if not services:
            raise ConfigError("Nothing to run: outbox.enabled is false, and there is no [sinks.NAME].")
        services += schema_services(settings, publishes=publishes, sinks=sinks)
        services += retention_services(settings, cluster, publishes=publishes, sinks=sinks)
        code = Supervisor(settings, cluster, services).run(drain=drain, timeout=timeout)
    except RelayError as error:
        code = error.exit_code
        if sys.stderr.isatty():
            click.ClickException(str(error)).show()
        else:
            log.error("failed", error=str(error), exit_code=code)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)  # a handler or a client that is stuck must not outlast the grace period
