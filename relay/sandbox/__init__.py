"""Real PostgreSQL and Apache Kafka on loopback, for `relay sandbox`, the demo, tests and benchmarks."""

from relay.sandbox.downloads import conda_package, maven_artifacts
from relay.sandbox.kafka import Broker, Kafka
from relay.sandbox.postgres import Postgres
from relay.sandbox.process import Process, SandboxError, Workspace, free_port
from relay.sandbox.registry import SchemaRegistry
from relay.sandbox.servers import running

__all__ = [
    "Broker",
    "Kafka",
    "Postgres",
    "Process",
    "SandboxError",
    "SchemaRegistry",
    "Workspace",
    "conda_package",
    "free_port",
    "maven_artifacts",
    "running",
]
