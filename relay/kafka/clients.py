"""Builds Kafka clients from the user's properties and the ones that keep the guarantees."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import structlog
from confluent_kafka import (
    KafkaError,
    KafkaException,
    Message,
)

from relay.config import Settings, import_callable, read_secret
from relay.errors import ConfigError, KafkaUnavailable, secrets
from relay.errors.text import describe

log = structlog.get_logger()

T = TypeVar("T")

REQUEST_TIMEOUT = 3.0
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
        ("publishers would fence each other; set outbox.transactional", "transactional.id", ()),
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

# A message's headers.
# Raises SystemError if a name is not UTF-8; never call it twice on such a message. The client then returns a
# list with a hole in it and an exception set. Once Python has optimised a plain `message.headers()` it no
# longer notices that exception, and the hole crashes the interpreter. A call through `partial` is always checked.
headers_of = partial(Message.headers)


def explain(error: KafkaError) -> str:
    return f"{secrets.redact(error.str())} ({error.name()})"


def user_properties(settings: Settings) -> dict[str, Any]:
    """The user's client properties, with secrets read from their files again. Refuses those that the relay sets."""
    kafka = settings.kafka
    if not kafka.brokers:
        raise ConfigError(
            "kafka.brokers is not set.",
            setting="kafka.brokers",
            fix="Set RELAY_KAFKA_BROKERS to HOST:PORT[,HOST:PORT...].",
        )
    if "@" in kafka.brokers:  # the client would quote it in its errors
        raise ConfigError(
            "kafka.brokers takes HOST:PORT[,HOST:PORT...] only.",
            setting="kafka.brokers",
            fix="Put credentials in kafka.properties, as sasl.username and sasl.password.",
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
            raise ConfigError(
                f"{name} is refused: {reserved[0]}.", setting="kafka.properties", fix="Remove it."
            )
    return {**properties, "bootstrap.servers": kafka.brokers}


def files_stamp(settings: Settings) -> list[object]:
    """A value that changes when a secret or certificate file is replaced. A client must then be rebuilt to read it."""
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
            "kafka.oauth_token must return (token, expiry), where expiry is a future time in seconds "
            "since 1970.",
            setting="kafka.oauth_token",
        )


def client_properties(
    settings: Settings, required: Mapping[str, object], defaults: Mapping[str, object] | None = None
) -> dict[str, Any]:
    properties = {**_COMMON, **(defaults or {}), **user_properties(settings), **required}
    if name := settings.kafka.oauth_token:
        mechanism = properties.get("sasl.mechanism") or properties.get("sasl.mechanisms")
        if mechanism != "OAUTHBEARER" or "sasl" not in str(properties.get("security.protocol")).lower():
            raise ConfigError(
                'kafka.oauth_token needs "sasl.mechanism" = "OAUTHBEARER" and "security.protocol" = '
                '"SASL_SSL" in kafka.properties.',
                setting="kafka.oauth_token",
            )
        properties["oauth_cb"] = _Tokens(name, settings)
    return properties


def build_client(
    kind: Callable[[dict[str, Any]], T],
    settings: Settings,
    required: Mapping[str, object],
    defaults: Mapping[str, object] | None = None,
) -> T:
    """Builds a Kafka client. The user's properties override `defaults`, and `required` overrides both."""
    properties = client_properties(settings, required, defaults)
    try:
        return kind(properties)
    except KafkaException as error:
        if error.args[0].code() == KafkaError.SASL_AUTHENTICATION_FAILED:
            raise KafkaUnavailable(explain(error.args[0])) from None
        raise ConfigError(secrets.redact(error.args[0].str()), setting="kafka.properties") from None
    except (TypeError, ValueError) as error:
        raise ConfigError(secrets.redact(str(error)), setting="kafka.properties") from None


def half_poll_interval(settings: Settings) -> float:
    """Half of max.poll.interval.ms, in seconds: the longest that a sink may go without polling."""
    interval = settings.kafka.properties.get("max.poll.interval.ms", "")
    return (int(interval) if interval.isdigit() else 300_000) / 2000
