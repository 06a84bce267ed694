"""`relay sandbox` and `relay demo`, which need the [sandbox] extra."""

import contextlib
import importlib.util
from collections.abc import Iterator

import click


@contextlib.contextmanager
def _sandbox_errors() -> Iterator[None]:
    if not all(map(importlib.util.find_spec, ("platformdirs", "rattler"))):
        raise click.ClickException(
            "This command needs the [sandbox] extra. In a clone of the project, run: pip install '.[sandbox]'"
        )
    from relay.sandbox import SandboxError, servers

    servers.interrupt_on_sigterm()
    try:
        yield
    except SandboxError as error:
        raise click.ClickException(str(error)) from error


@click.command()
@click.option("--brokers", type=click.IntRange(1, 9), default=1, help="3 gives a replicated cluster.")
@click.option("--registry", is_flag=True, help="Run a schema registry too.")
def sandbox(brokers: int, registry: bool) -> None:
    """Run a throwaway PostgreSQL and Apache Kafka on loopback."""
    with _sandbox_errors(), contextlib.suppress(KeyboardInterrupt):
        from relay.sandbox import SchemaRegistry, servers

        with (
            servers.running(brokers) as (postgres, kafka),
            SchemaRegistry() if registry else contextlib.nullcontext() as schemas,
        ):
            click.echo(f"export RELAY_DATABASE_URL={postgres.create_database('app')}")
            click.echo(f"export RELAY_KAFKA_BROKERS={kafka.bootstrap}")
            if schemas:
                click.echo(f"export RELAY_REGISTRY_URL={schemas.url}")
            click.echo(f"# A second database, for a sink: {postgres.create_database('downstream')}")
            click.echo("Ready. Ctrl-C stops the servers and deletes their data.", err=True)
            servers.watch(postgres, kafka)


@click.command()
@click.option("--saga", is_flag=True, help="Run sagas across four databases instead.")
def demo(saga: bool) -> None:
    """Carry orders between two databases in a sandbox, with crashes on the way."""
    with _sandbox_errors():
        if not importlib.import_module(f"relay.sandbox.demo.{'sagas' if saga else 'orders'}").run():
            raise click.ClickException("The demo found the faults counted above.")
