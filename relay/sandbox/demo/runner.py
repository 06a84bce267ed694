"""What every demo needs: servers, databases, relay processes and a live display."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import psycopg
from confluent_kafka.admin import AdminClient
from confluent_kafka.cimpl import NewTopic
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Table

from relay.sandbox import Kafka, Postgres, Process, SandboxError, Workspace, running

WAIT_SECONDS = 90

Connection = psycopg.Connection[tuple[Any, ...]]


class DemoRunner:
    """Creates a demo's databases and topics, runs and kills its relay processes, and prints its progress."""

    def __init__(self, postgres: Postgres, kafka: Kafka, cleanup: contextlib.ExitStack) -> None:
        self.console = Console(markup=False, highlight=False)
        self.brokers = kafka.bootstrap
        self.daemons: dict[str, Process] = {}
        self._postgres = postgres
        self._cleanup = cleanup
        self._workspace = cleanup.enter_context(Workspace())
        self._refresh: Callable[[], None] = lambda: None
        self._began = time.monotonic()

    def say(self, text: str, style: str | None = None) -> None:
        self.console.print(f"{time.monotonic() - self._began:5.1f} s  {text}", style=style, soft_wrap=True)

    def create_database(self, name: str) -> str:
        url = self._postgres.create_database(name)
        self.run(url, "migrate")
        return url

    def connect(self, url: str) -> Connection:
        return self._cleanup.enter_context(contextlib.closing(psycopg.connect(url, autocommit=True)))

    def create_topics(self, *names: str, partitions: int = 6) -> None:
        admin = AdminClient({"bootstrap.servers": self.brokers, "log_level": 4})
        for creation in admin.create_topics([NewTopic(name, partitions) for name in names]).values():
            creation.result()

    def run(self, url: str, *arguments: str) -> None:
        self._relay(f"relay {arguments[0]}", url, arguments, {}).check_success()

    def start(self, name: str, url: str, *arguments: str, env: Mapping[str, str] | None = None) -> None:
        """The daemon's connections show `name` in pg_stat_activity."""
        self.daemons[name] = self._relay(name, f"{url}?application_name={name}", arguments, env or {})

    def kill(self, name: str, detail: str = "") -> None:
        process = self.daemons.pop(name)
        process.check_running()
        process.kill()
        self.say(f"SIGKILL to {name} (pid {process.pid}){detail}", "bold yellow")

    def stop(self, name: str) -> None:
        process = self.daemons.pop(name)
        process.stop()
        process.check_success()

    def wait_until(self, condition: Callable[[], object], what: str) -> None:
        deadline = time.monotonic() + WAIT_SECONDS
        while not condition():
            for process in self.daemons.values():
                process.check_running()
            if time.monotonic() > deadline:
                logs = (str(process.failure("is still running")) for process in self.daemons.values())
                raise SandboxError("\n".join([f"Waited {WAIT_SECONDS} s for {what}.", *logs]))
            self._refresh()
            time.sleep(0.1)

    @contextlib.contextmanager
    def showing(self, counters: Mapping[str, Callable[[], int]]) -> Iterator[None]:
        """On a terminal, a bar for each counter, scaled to the first. They move during `wait_until`."""
        columns = TextColumn("{task.description}"), BarColumn(), TextColumn("{task.completed:>7,}")
        with Progress(
            *columns, console=self.console, transient=True, disable=not self.console.is_terminal
        ) as progress:
            tasks = [progress.add_task(label) for label in counters]

            def refresh() -> None:
                counts = [count() for count in counters.values()]
                for task, count in zip(tasks, counts, strict=True):
                    progress.update(task, completed=count, total=max(counts[0], 1))

            self._refresh = refresh
            try:
                yield
            finally:
                self._refresh = lambda: None

    def verdict(self, figures: Mapping[str, int], faults: Mapping[str, int], claim: str) -> bool:
        """Prints both sets of counts. The demo passes if every fault is zero."""
        table = Table.grid("", padding=(0, 2))
        table.add_column(justify="right")
        for label, count in figures.items():
            table.add_row(label, f"{count:,}")
        for label, count in faults.items():
            table.add_row(label, f"{count:,}", style="bold red" if count else "green")
        self.console.print("", table, "")
        if any(faults.values()):
            self.console.print("FAILED", style="bold red")
            return False
        self.console.print(f"PASSED: {claim}", style="bold green", soft_wrap=True)
        return True

    def _relay(self, name: str, url: str, arguments: Sequence[str], env: Mapping[str, str]) -> Process:
        # The user's own settings must not point these processes at a real system.
        inherited = {key: value for key, value in os.environ.items() if not key.startswith(("RELAY_", "PG"))}
        settings = {
            "RELAY_DATABASE_URL": url,
            "RELAY_KAFKA_BROKERS": self.brokers,
            "RELAY_HTTP_LISTEN": "off",
            # A killed sink keeps its partitions until its session times out.
            "RELAY_KAFKA_PROPERTY_SESSION_TIMEOUT_MS": "3000",
            "RELAY_KAFKA_PROPERTY_HEARTBEAT_INTERVAL_MS": "300",
        }
        command = [sys.executable, "-m", "relay", *arguments]
        return self._workspace.start(name, command, env={**inherited, **settings, **env})


@contextlib.contextmanager
def start_demo() -> Iterator[DemoRunner]:
    with running() as (postgres, kafka), contextlib.ExitStack() as cleanup:
        runner = DemoRunner(postgres, kafka, cleanup)
        runner.say(f"PostgreSQL is on port {postgres.port} and Kafka on port {kafka.brokers[0].port}")
        yield runner


def count(conn: Connection, query: str) -> int:
    return int(conn.execute(query).fetchall()[0][0])
