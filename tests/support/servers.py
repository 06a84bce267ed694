"""The servers that tests share. As a command, keeps a pair running for many pytest runs."""

import contextlib

from relay.sandbox import Kafka, Postgres
from relay.sandbox.servers import interrupt_on_sigterm, watch

POSTGRES_VARIABLE = "TEST_POSTGRES_URL"
KAFKA_VARIABLE = "TEST_KAFKA_BROKERS"


def shared_postgres():
    # Nothing crashes this server; a test that crashes one starts its own.
    return Postgres({"fsync": "off", "max_connections": 400})


def shared_kafka():
    return Kafka(properties={"auto.create.topics.enable": False, "log.segment.delete.delay.ms": 1000})


if __name__ == "__main__":
    interrupt_on_sigterm()
    with contextlib.suppress(KeyboardInterrupt), shared_postgres() as postgres, shared_kafka() as kafka:
        print(f"export {POSTGRES_VARIABLE}={postgres.superuser_url}")
        print(f"export {KAFKA_VARIABLE}={kafka.bootstrap}", flush=True)
        watch(postgres, kafka)
