import click

from relay.cli.common import load_settings
from relay.config import Settings
from relay.daemon.logs import printable
from relay.database import Connection, connect
from relay.inbox.setup import inbox_steps
from relay.outbox.setup import outbox_steps
from relay.outbox.table import Outbox
from relay.schema import Step, migration_steps, migration_turn


@click.command()
@click.option("--sql", "print_only", is_flag=True, help="Print the SQL instead of running it.")
def migrate(print_only: bool) -> None:
    """Create or upgrade what the relay needs. Safe to run again, and beside running daemons."""
    settings = load_settings()
    database = settings.database
    if print_only and not (database.url or database.url_file):
        click.echo("-- No database is set, so this is the SQL for an empty one.\n")
        _print(_plan(None, settings))
    elif print_only:
        with connect(database) as conn:
            _print(_plan(conn, settings))
    else:
        with migration_turn(database), connect(database, patient=True) as conn:
            steps = _plan(conn, settings)
            for step in steps:
                step.run(conn)
                click.echo(printable(step.note))
            if settings.outbox.enabled:
                Outbox.open(conn, settings)
        click.echo("Done." if steps else "Already up to date.")


def _plan(conn: Connection | None, settings: Settings) -> list[Step]:
    """Whole before any of it runs, so that a table that does not fit leaves the database untouched."""
    outbox = outbox_steps(conn, settings) if settings.outbox.enabled else ()
    return [*migration_steps(conn, settings.database), *outbox, *inbox_steps(conn, settings)]


def _print(steps: list[Step]) -> None:
    click.echo("\n\n".join(step.script() for step in steps) or "-- Already up to date.")
