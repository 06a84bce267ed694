"""Apache Kafka in KRaft mode on loopback ports. Every broker is a controller too."""

import base64
import logging
import os
import secrets
import shlex
import socket
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient

from relay.sandbox.downloads import java_home, maven_artifacts
from relay.sandbox.process import LOOPBACK, Process, Server, Workspace, free_port

VERSION = "4.4.0"
ARTIFACTS = (
    f"org.apache.kafka:kafka_2.13:{VERSION}",
    f"org.apache.kafka:kafka-tools:{VERSION}",
    "org.slf4j:slf4j-simple:1.7.36",
)
QUICK_START_JVM = ("-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1")

# Groups form at once and may notice a dead member within a second, if the client asks for that.
PROPERTIES: Mapping[str, object] = {
    "process.roles": "broker,controller",
    "controller.listener.names": "CONTROLLER",
    "inter.broker.listener.name": "INTERNAL",
    "num.partitions": 6,
    "group.initial.rebalance.delay.ms": 0,
    "group.min.session.timeout.ms": 500,
    "group.consumer.min.session.timeout.ms": 500,
    "group.consumer.session.timeout.ms": 6000,
    "group.consumer.min.heartbeat.interval.ms": 100,
    "group.consumer.heartbeat.interval.ms": 500,
    "offsets.topic.num.partitions": 2,
    "transaction.state.log.num.partitions": 2,
    "log.cleaner.dedupe.buffer.size": 8 << 20,
}

# For clients that probe a broker which is not up yet.
_silent = logging.Logger("silent", logging.CRITICAL + 1)


class Broker:
    """One broker process. `properties` are written at every start, so they may change while it is stopped."""

    process: Process

    def __init__(self, cluster: "Kafka", node_id: int, listeners: Sequence[str]) -> None:
        self.id = node_id
        self.ports = {name: free_port() for name in listeners}
        self.port = self.advertised_port = self.ports["PLAINTEXT"]
        self.properties: dict[str, object] = {}
        self.data = cluster.workspace.path / f"broker-{node_id}"
        self._cluster = cluster

    @property
    def pid(self) -> int:
        return self.process.pid

    def format(self, arguments: Sequence[str]) -> Process:
        command = self._cluster.java("kafka.tools.StorageTool", "format", "-c", self._configure(), *arguments)
        return self._cluster.workspace.start(f"format-{self.id}", command)

    def start(self, *, wait: bool = True) -> None:
        """A broker gets ready only when most of the cluster runs: start all but the last without waiting."""
        command = self._cluster.java("kafka.Kafka", self._configure(), options=self._cluster.jvm_options)
        self.process = self._cluster.workspace.start(f"broker-{self.id}", command)
        if wait:
            self.wait_ready()

    def wait_ready(self, peers: Sequence["Broker"] = ()) -> None:
        address = (LOOPBACK, self.ports["INTERNAL"])

        def listens() -> bool:
            with socket.socket() as probe:
                return probe.connect_ex(address) == 0

        def serves() -> bool:
            try:
                return {self.id, *(peer.id for peer in peers)} <= set(admin.list_topics(timeout=1).brokers)
            except KafkaException:
                return False

        self.process.wait_ready(listens)
        admin = AdminClient({"bootstrap.servers": "{}:{}".format(*address)}, logger=_silent)
        self.process.wait_ready(serves)

    def stop(self) -> None:
        """A controlled shutdown, which hands over the partitions that it leads."""
        self.process.stop()

    def kill(self) -> None:
        self.process.kill()

    def _configure(self) -> Path:
        advertised = self.ports | {"PLAINTEXT": self.advertised_port}
        properties = {
            "node.id": self.id,
            "log.dirs": self.data,
            "listeners": ",".join(f"{name}://{LOOPBACK}:{port}" for name, port in self.ports.items()),
            "advertised.listeners": ",".join(
                f"{name}://{LOOPBACK}:{port}" for name, port in advertised.items()
            ),
            **self._cluster.properties,
            **self.properties,
        }
        lines = (f"{k}={str(v).lower() if isinstance(v, bool) else v}\n" for k, v in properties.items())
        return self._cluster.workspace.write(f"broker-{self.id}.properties", "".join(lines))


class Kafka(Server):
    """A throwaway Kafka cluster.

    `listeners` adds listeners, as name: security protocol. `advertise` is given each broker's PLAINTEXT port and
    returns the port that clients are sent to.
    """

    def __init__(
        self,
        brokers: int = 1,
        properties: Mapping[str, object] | None = None,
        *,
        listeners: Mapping[str, str] | None = None,
        format_arguments: Sequence[str] = (),
        jvm_options: Sequence[str] | None = None,
        advertise: Callable[[int], int] = lambda port: port,
    ) -> None:
        self.jars = maven_artifacts(*ARTIFACTS)
        self._java = java_home() / "bin" / "java"
        if jvm_options is None:
            jvm_options = shlex.split(os.environ.get("RELAY_SANDBOX_JVM_OPTIONS", "")) or QUICK_START_JVM
        self.jvm_options = jvm_options
        self._format_arguments = format_arguments
        self.workspace = Workspace()
        protocols = dict.fromkeys(("PLAINTEXT", "INTERNAL", "CONTROLLER"), "PLAINTEXT") | dict(
            listeners or {}
        )
        self.brokers = [Broker(self, node_id, list(protocols)) for node_id in range(1, brokers + 1)]
        for broker in self.brokers:
            broker.advertised_port = advertise(broker.port)
        replicas, in_sync = min(brokers, 3), 2 if brokers >= 3 else 1
        voters = (f"{broker.id}@{LOOPBACK}:{broker.ports['CONTROLLER']}" for broker in self.brokers)
        self.properties = {
            **PROPERTIES,
            "controller.quorum.voters": ",".join(voters),
            "listener.security.protocol.map": ",".join(map(":".join, protocols.items())),
            "default.replication.factor": replicas,
            "offsets.topic.replication.factor": replicas,
            "transaction.state.log.replication.factor": replicas,
            "min.insync.replicas": in_sync,
            "transaction.state.log.min.isr": in_sync,
            **(properties or {}),
        }

    @property
    def bootstrap(self) -> str:
        return ",".join(f"{LOOPBACK}:{broker.advertised_port}" for broker in self.brokers)

    def listener(self, name: str) -> str:
        """Bootstrap addresses for one listener. INTERNAL is plain, and never behind `advertise`."""
        return ",".join(f"{LOOPBACK}:{broker.ports[name]}" for broker in self.brokers)

    def java(
        self,
        main_class: str,
        *arguments: str | Path,
        jars: Sequence[Path] = (),
        options: Sequence[str] = QUICK_START_JVM,
    ) -> list[str]:
        """The command that runs a class (or a .java file) with Kafka's jars and the `jars` folders."""
        return [
            str(self._java),
            *options,
            # A killed JVM would leave its counters and unpacked compression libraries in the system's folder.
            "-XX:-UsePerfData",
            f"-Djava.io.tmpdir={self.workspace.path}",
            "-Djava.net.preferIPv4Stack=true",
            "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
            "-cp",
            os.pathsep.join(str(folder / "*") for folder in (self.jars, *jars)),
            main_class,
            *map(str, arguments),
        ]

    def start(self) -> None:
        cluster_id = base64.urlsafe_b64encode(b"\x01" + secrets.token_bytes(15)).decode().rstrip("=")
        new = [broker for broker in self.brokers if not broker.data.exists()]
        for process in [broker.format(["-t", cluster_id, *self._format_arguments]) for broker in new]:
            process.check_success()
        for broker in self.brokers:
            broker.start(wait=False)
        for broker in self.brokers:
            broker.wait_ready(self.brokers)
