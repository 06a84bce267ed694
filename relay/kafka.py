"""Client settings that keep the guarantees, and questions to the cluster that cannot hang."""

import json
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import structlog
from confluent_kafka import (
    Consumer,
    IsolationLevel,
    KafkaError,
    KafkaException,
    Message,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient, OffsetSpec

from relay import secrets
from relay.config import Settings, import_callable, read_secret
from relay.errors import ConfigError, KafkaUnavailable, describe

log = structlog.get_logger()

T = TypeVar("T")
Partition = tuple[str, int]

REQUEST_TIMEOUT = 3.0
_COORDINATOR = Path(__file__).with_name("coordinator.py")
_START_TIMEOUT = 5.0  # for an interpreter, on a busy machine
_FARTHEST_EXPIRY = 1e11  # a larger number is in milliseconds

# Why the relay sets each of these itself, and the values that a user may repeat.
_RESERVED: dict[str, tuple[str, tuple[str, ...]]] = {
    name: (reason, allowed)
    for reason, names, allowed in [
        ("an event could be lost with a broker", "acks request.required.acks", ("all", "-1")),
        ("a retry could reorder events", "enable.idempotence", ("true",)),
        ("a retry could reorder events", "retries message.send.max.retries queuing.strategy", ()),
        ("an event could expire and be overtaken", "message.timeout.ms delivery.timeout.ms", ("0",)),
        (
            "a round could be split, and a failed event overtaken",
            "linger.ms queue.buffering.max.ms batch.size batch.num.messages message.max.bytes "
            "queue.buffering.max.messages queue.buffering.max.kbytes enable.gapless.guarantee",
            (),
        ),
        ("acknowledgements could not be checked", "delivery.report.only.error", ("false",)),
        ("the publisher does not use Kafka transactions", "transactional.id", ()),
        ("keys are placed as Java's client places them", "partitioner", ("murmur2_random", "murmur2")),
        ("offsets are committed with the effects", "enable.auto.commit auto.commit.enable", ("false",)),
        ("offsets are committed with the effects", "enable.auto.offset.store", ("false",)),
        ("a gap could be skipped; set sinks.NAME.start", "auto.offset.reset", ("error",)),
        ("aborted events could be applied", "isolation.level", ("read_committed",)),
        ("the sink needs it to find a partition's end", "enable.partition.eof", ("true",)),
        ("sinks would share a group; set sinks.NAME.group", "group.id", ()),
        ("set kafka.brokers", "bootstrap.servers metadata.broker.list", ()),
    ]
    for name in names.split()
}
_SECRET_WORDS = ("password", "secret", "passphrase", "key.pem", "oauthbearer.config", "jaas")
_COMMON = {
    "client.id": "outbox-relay",
    "log_level": 0,  # errors arrive through the callback, and are logged once
    "socket.keepalive.enable": True,
    "socket.nagle.disable": True,
    "socket.connection.setup.timeout.ms": 5000,
    "reconnect.backoff.max.ms": 2000,
}

# Raises SystemError if a name is not UTF-8; never call it twice on such a message. The client then returns a
# list with a hole in it and an exception set. Once Python has optimised a plain `message.headers()` it no
# longer notices that exception, and the hole crashes the interpreter. A call through `partial` is always checked.
headers_of = partial(Message.headers)


def explain(error: KafkaError) -> str:
    return f"{secrets.redact(error.str())} ({error.name()})"


def user_properties(settings: Settings) -> dict[str, Any]:
    """Reads the secret files afresh."""
    kafka = settings.kafka
    if not kafka.brokers:
        raise ConfigError("kafka.brokers is not set. Set RELAY_KAFKA_BROKERS to HOST:PORT[,HOST:PORT...].")
    if "@" in kafka.brokers:  # the client would quote it in its errors
        raise ConfigError(
            "kafka.brokers takes HOST:PORT[,HOST:PORT...] only. Put credentials in kafka.properties, as "
            "sasl.username and sasl.password."
        )
    properties: dict[str, Any] = dict(kafka.properties)
    for name, path in kafka.property_files.items():
        properties[name] = read_secret(path, f"kafka.property_files.{name}")
    for name, value in list(properties.items()):
        if any(word in name for word in _SECRET_WORDS):
            secrets.remember(value)
        # librdkafka also takes a topic's properties under this prefix.
        reserved = _RESERVED.get(name.removeprefix("topic."))
        if reserved and properties.pop(name).lower() not in reserved[1]:
            raise ConfigError(f"kafka.properties: {name} is refused: {reserved[0]}. Remove it.")
    return {**properties, "bootstrap.servers": kafka.brokers}


def files_stamp(settings: Settings) -> list[object]:
    """Changes when a secret's or a certificate's file is replaced. A client reads those only once."""
    kafka = settings.kafka
    located = [Path(path) for name, path in kafka.properties.items() if name.endswith(".location")]
    stamps: list[object] = []
    for path in [*kafka.property_files.values(), *located]:
        with suppress(OSError):
            status = path.stat()
            stamps.append((status.st_ino, status.st_mtime_ns))
    return stamps


class _Tokens:
    """Asks the user's function for OAUTHBEARER tokens, on behalf of one client."""

    def __init__(self, name: str, settings: Settings) -> None:
        self._function = import_callable(name, "kafka.oauth_token", settings.directory)
        # The client would wait ten seconds for its first token, and then not say why none came.
        self._first: tuple[object, ...] | None = self._fetch()

    def __call__(self, _config: str) -> tuple[object, ...]:
        first, self._first = self._first, None
        try:
            return first or self._fetch()
        except (KafkaUnavailable, ConfigError) as error:
            log.warning("token_failed", error=describe(error))
            raise  # the client drops it, and asks again in ten seconds

    def _fetch(self) -> tuple[object, ...]:
        try:
            answer = self._function()
        except Exception as error:
            raise KafkaUnavailable(f"kafka.oauth_token failed: {describe(error)}") from None
        match answer:
            case (str(token), int(expiry) | float(expiry), *rest) if time.time() < expiry < _FARTHEST_EXPIRY:
                return secrets.remember(token, short_lived=True), float(expiry), *rest
        raise ConfigError(
            "kafka.oauth_token must return (token, expiry), where expiry is a future time in seconds since 1970."
        )


def _client_properties(
    settings: Settings, required: Mapping[str, object], defaults: Mapping[str, object] | None = None
) -> dict[str, Any]:
    properties = {**_COMMON, **(defaults or {}), **user_properties(settings), **required}
    if name := settings.kafka.oauth_token:
        mechanism = properties.get("sasl.mechanism") or properties.get("sasl.mechanisms")
        if mechanism != "OAUTHBEARER" or "sasl" not in str(properties.get("security.protocol")).lower():
            raise ConfigError(
                'kafka.oauth_token needs "sasl.mechanism" = "OAUTHBEARER" and "security.protocol" = "SASL_SSL" '
                "in kafka.properties."
            )
        properties["oauth_cb"] = _Tokens(name, settings)
    return properties


def build_client(
    kind: Callable[[dict[str, Any]], T],
    settings: Settings,
    required: Mapping[str, object],
    defaults: Mapping[str, object] | None = None,
) -> T:
    """The user's properties win over `defaults`, and `required` wins over both."""
    properties = _client_properties(settings, required, defaults)
    try:
        return kind(properties)
    except KafkaException as error:
        if error.args[0].code() == KafkaError.SASL_AUTHENTICATION_FAILED:
            raise KafkaUnavailable(explain(error.args[0])) from None
        raise ConfigError(f"kafka.properties: {secrets.redact(error.args[0].str())}") from None
    except (TypeError, ValueError) as error:
        raise ConfigError(f"kafka.properties: {secrets.redact(str(error))}") from None


@dataclass(frozen=True)
class TopicInfo:
    id: str = ""
    partitions: int = 0
    leaderless: frozenset[int] = frozenset()
    error: str | None = None  # why the topic cannot be used: it is missing, or forbidden
    missing: bool = False


class Cluster:
    """Safe to share between threads. A failed request raises KafkaUnavailable and renews the client."""

    def __init__(self, settings: Settings, timeout: float = REQUEST_TIMEOUT) -> None:
        self.timeout = timeout
        self._settings = settings
        self._lock = threading.Lock()
        self._admin: AdminClient | None = None
        self._causes: list[str] = []

    @property
    def admin(self) -> AdminClient:
        with self._lock:
            if self._admin is None:
                causes = self._causes = []

                def note(error: KafkaError) -> None:
                    if error.code() != KafkaError._ALL_BROKERS_DOWN:
                        causes[:] = [explain(error)]

                required = {"error_cb": note, "allow.auto.create.topics": False}
                self._admin = build_client(AdminClient, self._settings, required)
            return self._admin

    def ask(self, request: Callable[[AdminClient], T]) -> T:
        admin = self.admin
        try:
            admin.poll(0)
            return request(admin)
        except (KafkaException, TimeoutError) as error:
            admin.poll(0)
            reason = explain(error.args[0]) if isinstance(error, KafkaException) else "no answer"
            causes = self._causes
            with self._lock:
                if self._admin is admin:
                    self._admin = None
            raise KafkaUnavailable("; ".join([f"Kafka: {reason}", *causes])) from None

    def ask_coordinator(self, call: str, **arguments: object) -> Any:
        """Runs a function of relay.coordinator in a child process. No request about a group may go through `ask`."""
        _ = self.admin  # bad properties raise ConfigError here, where the child would only fail
        properties = _client_properties(self._settings, {"allow.auto.create.topics": False})
        tokens = properties.pop("oauth_cb", None)
        request = {"call": call, "arguments": arguments, "timeout": self.timeout, "properties": properties}
        try:
            child = subprocess.run(
                [sys.executable, "-P", _COORDINATOR],
                input=json.dumps({**request, "token": tokens and tokens("")}).encode(),
                capture_output=True,
                timeout=self.timeout + _START_TIMEOUT,
                start_new_session=True,  # Ctrl-C is for the command to handle
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise KafkaUnavailable("Kafka: no answer from a group's coordinator") from None
        if child.returncode:
            last_words = secrets.redact(child.stderr.decode(errors="replace").strip().rpartition("\n")[2])
            raise KafkaUnavailable(
                f"Kafka: the client that asked a group's coordinator ended with {child.returncode}: {last_words}"
            )
        reply = json.loads(child.stdout)
        if errors := reply.get("errors"):
            raise KafkaUnavailable("Kafka: " + "; ".join(explain(KafkaError(*error)) for error in errors))
        return reply["answer"]

    def answer(self, future: Future[T]) -> T:
        return future.result(self.timeout + 1)

    def ping(self) -> None:
        self.ask(lambda admin: self.answer(admin.describe_cluster(request_timeout=self.timeout)))

    def topic_names(self) -> list[str]:
        return list(self.ask(lambda admin: admin.list_topics(timeout=self.timeout)).topics)

    def describe(self, topics: Iterable[str]) -> dict[str, TopicInfo]:
        def request(admin: AdminClient) -> dict[str, TopicInfo]:
            futures = admin.describe_topics(TopicCollection(names), request_timeout=self.timeout)
            return {name: self._topic_info(name, future) for name, future in futures.items()}

        names = sorted(set(topics))
        return self.ask(request) if names else {}

    def _topic_info(self, name: str, future: Future[Any]) -> TopicInfo:
        try:
            topic = self.answer(future)
        except KafkaException as error:
            if error.args[0].code() == KafkaError.UNKNOWN_TOPIC_OR_PART:
                return TopicInfo(error=f"topic {name} does not exist", missing=True)
            if error.args[0].code() < 0:  # the client's own codes: no broker answered
                raise
            return TopicInfo(error=f"topic {name}: {explain(error.args[0])}")
        leaderless = frozenset(p.id for p in topic.partitions if p.leader is None or p.leader.id < 0)
        return TopicInfo(str(topic.topic_id), len(topic.partitions), leaderless)

    def offsets(
        self, partitions: Collection[Partition], spec: Any, *, committed: bool = False
    ) -> dict[Partition, int]:
        """`spec` is an OffsetSpec. With `committed`, the end stops at the first open transaction."""

        def request(admin: AdminClient) -> dict[Partition, int]:
            futures = admin.list_offsets(
                {TopicPartition(*partition): spec for partition in partitions},
                isolation_level=IsolationLevel.READ_COMMITTED
                if committed
                else IsolationLevel.READ_UNCOMMITTED,
                request_timeout=self.timeout,
            )
            return {(p.topic, p.partition): self.answer(future).offset for p, future in futures.items()}

        return self.ask(request) if partitions else {}

    def start_offsets(self, partitions: Collection[Partition]) -> dict[Partition, int]:
        return self.offsets(partitions, OffsetSpec.earliest())

    def end_offsets(
        self, partitions: Collection[Partition], *, committed: bool = True
    ) -> dict[Partition, int]:
        return self.offsets(partitions, OffsetSpec.latest(), committed=committed)

    def group_offsets(self, group: str, partitions: Collection[Partition]) -> dict[Partition, TopicPartition]:
        """Asks through a consumer that never joins, which is safe in this process: see relay.coordinator."""
        if not partitions:
            return {}
        required = {"group.id": group, "enable.auto.commit": False, "isolation.level": "read_uncommitted"}
        with closing(build_client(Consumer, self._settings, required)) as consumer:
            try:
                found = consumer.committed([TopicPartition(*p) for p in partitions], self.timeout)
            except KafkaException as error:
                raise KafkaUnavailable(f"Kafka: group {group}: {explain(error.args[0])}") from None
        for partition in found:
            if partition.error is not None:
                raise KafkaUnavailable(f"Kafka: group {group}: {explain(partition.error)}")
        return {(p.topic, p.partition): p for p in found if p.offset >= 0}


def partitions_of(topics: Mapping[str, TopicInfo]) -> list[Partition]:
    return [(name, number) for name, info in topics.items() for number in range(info.partitions)]


def partition_columns(partitions: Collection[Partition]) -> dict[str, object]:
    """As the two parallel arrays that a query takes."""
    return {"topics": [topic for topic, _ in partitions], "partitions": [number for _, number in partitions]}
