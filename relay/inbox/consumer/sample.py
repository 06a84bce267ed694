"""Looks at the first records of a new sink's topics, to refuse settings that would park them all."""

from relay.config import Settings
from relay.errors import ConfigError
from relay.formats import jsontext, load_format
from relay.inbox.consumer.records import USE_A_HEADER
from relay.kafka.cluster import Cluster, partitions_of
from relay.kafka.scanner import scan
from relay.kafka.subscriptions import describe_matching

_PER_PARTITION = 20


def reads_json_in_bytes(settings: Settings, sink: str) -> str | None:
    """The setting that takes a field from the payload, if the sink's format does not promise JSON."""
    own = settings.sinks[sink]
    named = [
        name for name in ("event_id", "aggregate_id") if (getattr(own, name) or "").startswith("payload.")
    ]
    return named[0] if named and not load_format(own.format).is_json else None


def require_some_json(settings: Settings, sink: str, setting: str, cluster: Cluster) -> None:
    """Raises ConfigError if the topics have values and none is JSON. JSON that is kept as bytes does have fields."""
    own = settings.sinks[sink]
    if own.start != "earliest":
        return
    partitions = partitions_of(describe_matching(cluster, own.topics))
    starts, ends = cluster.start_offsets(partitions), cluster.end_offsets(partitions)
    firsts = {p: range(starts[p], min(starts[p] + _PER_PARTITION, ends[p])) for p in partitions}
    verdicts = {_is_json(record.value) for record in scan(settings, firsts, failed=set()) if record.value}
    if verdicts == {False}:
        raise ConfigError(
            f'the records are not JSON, so under format = "{own.format}" they have no {getattr(own, setting)}.',
            setting=f"sinks.{sink}.{setting}",
            fix=f"{USE_A_HEADER}.",
        )


def _is_json(value: bytes) -> bool:
    try:
        jsontext.field(value, [""])
    except (ValueError, RecursionError):
        return False
    return True
