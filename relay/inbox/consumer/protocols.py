"""Turns a sink's settings into its consumers' group protocol and identity."""

from confluent_kafka import KafkaError

from relay.config import Settings
from relay.errors import ConfigError, KafkaUnavailable, Refusal
from relay.kafka.clients import explain

_CLASSIC_ONLY = ("session.timeout.ms", "heartbeat.interval.ms", "partition.assignment.strategy")


def group_properties(settings: Settings, sink: str, worker: int) -> dict[str, object]:
    own, given = settings.sinks[sink], settings.kafka.properties
    properties: dict[str, object] = {"group.id": settings.group_of(sink)}
    if own.protocol == "consumer" or given.get("group.protocol") == "consumer":
        if refused := [name for name in _CLASSIC_ONLY if name in given]:
            raise ConfigError(
                f"remove {' and '.join(refused)}. Under the consumer protocol, which sink "
                f"{sink} uses, the broker decides these.",
                setting="kafka.properties",
            )
        properties["group.protocol"] = "consumer"
    else:
        strategy = "cooperative-sticky" if own.protocol == "cooperative" else "range,roundrobin"
        properties["partition.assignment.strategy"] = given.get("partition.assignment.strategy", strategy)
    if instance := given.get("group.instance.id") or (own.static_membership and settings.kafka.instance_id):
        properties["group.instance.id"] = instance if worker == 1 else f"{instance}-w{worker}"
    return properties


def fatal_error(error: KafkaError, sink: str, instance: object) -> Exception:
    """The exception to raise for a fatal client error: Refusal ends the process, and any other rebuilds the client."""
    text = explain(error)
    duplicate = f"Another member of sink {sink} has the instance id {instance!r}"
    fix = "Give each process its own host name or RELAY_KAFKA_INSTANCE_ID"
    if instance and "fenced" in text.lower():
        return Refusal(f"{duplicate}, and has taken this one's place.", fix=f"{fix}.")
    if instance and "instance id" in text.lower().replace("_", " "):
        # Under the consumer protocol it may be this process's killed predecessor, whose session will end.
        return KafkaUnavailable(f"{duplicate}. Waiting for it to leave. {fix}.")
    return KafkaUnavailable(f"Kafka: {text}")
