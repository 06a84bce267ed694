"""Both servers together, as `relay sandbox` and the demo use them."""

import contextlib
import signal
import time
from collections.abc import Iterator
from typing import NoReturn

from relay.sandbox.downloads import console
from relay.sandbox.kafka import VERSION, Kafka
from relay.sandbox.postgres import Postgres


@contextlib.contextmanager
def running(brokers: int = 1) -> Iterator[tuple[Postgres, Kafka]]:
    with contextlib.closing(Postgres()) as postgres, contextlib.closing(Kafka(brokers)) as kafka:
        with console.status(f"Starting PostgreSQL and Apache Kafka {VERSION}"):
            postgres.start()
            kafka.start()
        yield postgres, kafka


def interrupt_on_sigterm() -> None:
    """Makes SIGTERM unwind as Ctrl-C does, so that the servers are gone by the time their owner exits."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def watch(postgres: Postgres, kafka: Kafka) -> NoReturn:
    """Blocks, and raises when PostgreSQL or the last broker has ended. Killing one broker is a fair test."""
    while True:
        postgres.process.check_running()
        if all(broker.process.returncode is not None for broker in kafka.brokers):
            kafka.brokers[0].process.check_running()
        time.sleep(0.5)
