"""`relay migrate`: runs or prints the SQL that sets a database up."""

import click

from relay.cli.common import load_settings
from relay.ops.migrate import carry_out, plan
from relay.postgres.connection import connect
from relay.postgres.migrations import MigrationStep
from relay.runtime.logs import printable


@click.command()
@click.option("--sql", "print_only", is_flag=True, help="Print the SQL instead of running it.")
def migrate(print_only: bool) -> None:
    """Create or upgrade what the relay needs. Safe to run again, and beside running daemons."""
    settings = load_settings()
    database = settings.database
    if print_only and not (database.url or database.url_file):
        click.echo("-- No database is set, so this is the SQL for an empty one.\n")
        _print(plan(None, settings))
    elif print_only:
        with connect(database) as conn:
            _print(plan(conn, settings))
    else:
        ending = "Already up to date."
        for note in carry_out(settings):
            click.echo(printable(note))
            ending = "Done."
        click.echo(ending)


def _print(steps: list[MigrationStep]) -> None:
    click.echo("\n\n".join(step.script() for step in steps) or "-- Already up to date.")
