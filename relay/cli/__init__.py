"""The `relay` command. Each command's module is imported only when it is used."""

import pkgutil
from pathlib import Path
from typing import Any

import click
import psycopg

from relay.errors import RelayError, Unavailable
from relay.errors.text import describe
from relay.runtime.logs import printable

# In the order of the help text.
_COMMANDS = {
    "demo": "sandbox:demo",
    "sandbox": "sandbox:sandbox",
    "migrate": "migrate:migrate",
    "publish": "daemons:publish",
    "sink": "daemons:sink",
    "run": "daemons:run",
    "status": "status:status",
    "doctor": "doctor:doctor",
    "parked": "parked:parked",
    "scheduled": "scheduled:scheduled",
    "offsets": "offsets:offsets",
    "wait": "sinks:wait",
    "retire": "sinks:retire",
    "topic": "topic:topic",
    "transactions": "transactions:transactions",
    "baseline": "baseline:baseline",
    "replay": "replay:replay",
    "trace": "trace:trace",
    "verify": "verify:verify",
    "prune": "prune:prune",
    "saga": "saga:saga",
}


class _CommandFailed(click.ClickException):
    """An error for click to print, with the relay's exit code."""

    def __init__(self, message: str, exit_code: int = 1) -> None:
        super().__init__(printable(message))
        self.exit_code = exit_code  # type: ignore[misc]


class _Commands(click.Group):
    """The group of commands. It imports each on first use, and turns errors into messages and exit codes."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return pkgutil.resolve_name(f"relay.cli.{_COMMANDS[cmd_name]}") if cmd_name in _COMMANDS else None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except RelayError as error:
            raise _CommandFailed(str(error), error.exit_code) from None
        except (psycopg.Error, Unavailable) as error:
            raise _CommandFailed(describe(error)) from None


@click.group(
    cls=_Commands,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 100,
        "token_normalize_func": str.lower,  # Every command inherits it, and so takes its choices in any case.
    },
)
@click.version_option(package_name="outbox-relay")
@click.option(
    "--config",
    # A file that cannot be read is bad configuration, exit 78, and not a wrong command line.
    type=click.Path(path_type=Path, readable=False),
    envvar="RELAY_CONFIG",
    help="A TOML file of settings.",
)
@click.option(
    "--database-url", metavar="URL", help="Sets database.url. Others can see it in the process list."
)
@click.option("--brokers", metavar="HOST:PORT,...", help="Sets kafka.brokers.")
@click.option("--log-level", type=click.Choice(["debug", "info", "warning", "error"]), help="Sets log.level.")
def main(**_options: object) -> None:
    """Carries events from a PostgreSQL outbox to Kafka and into another database: once, and in order.

    Two variables are enough to start: RELAY_DATABASE_URL and RELAY_KAFKA_BROKERS.
    """
