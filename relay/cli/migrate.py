"""`relay migrate`: runs or prints the SQL that sets a database up."""

import click

from relay.cli.common import load_settings, outbox_option
from relay.ops.migrate import carry_out, plan, plan_for_transaction, warnings
from relay.postgres.connection import Connection, connect
from relay.runtime.logs import printable


@click.command()
@click.option("--sql", "print_only", is_flag=True, help="Print the SQL instead of running it.")
@click.option(
    "--no-commit",
    is_flag=True,
    help="With --sql: print it for a tool's own transaction, without BEGIN, COMMIT or CONCURRENTLY.",
)
@outbox_option
def migrate(print_only: bool, no_commit: bool) -> None:
    """Create or upgrade what the relay needs. Safe to run again, and beside running daemons."""
    if no_commit and not print_only:
        raise click.UsageError("--no-commit goes with --sql.")
    settings = load_settings()
    database = settings.database

    def script(conn: Connection | None) -> str:
        steps = plan_for_transaction(conn, settings) if no_commit else plan(conn, settings)
        return "\n\n".join(step.script(commits=not no_commit) for step in steps) or "-- Already up to date."

    if print_only and not (database.url or database.url_file):
        click.echo("-- No database is set, so this is the SQL for an empty one.\n")
        click.echo(script(None))
    elif print_only:
        with connect(database) as conn:
            click.echo(script(conn))
    else:
        ending = "Already up to date."
        for note in carry_out(settings):
            click.echo(printable(note))
            ending = "Done."
        for warning in warnings(settings):
            click.echo(printable(f"Warning: {warning}"))
        click.echo(ending)
