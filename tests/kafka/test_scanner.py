"""Reading ranges of offsets from a topic."""

from relay.config import Settings
from relay.kafka.scanner import scan
from tests.support.topics import unique_name


def test_a_scan_yields_the_plain_records_of_its_range(brokers, topics, topic):
    settings = Settings(kafka={"brokers": brokers})
    topics.produce(
        topic, [{"key": "k", "value": f"v{n}", "headers": {"id": str(n)}, "partition": 0} for n in range(5)]
    )
    found = list(scan(settings, {(topic, 0): range(1, 3)}))
    assert [(r.topic, r.partition, r.offset, r.key, r.value, r.headers) for r in found] == [
        (topic, 0, 1, b"k", b"v1", [("id", b"1")]),
        (topic, 0, 2, b"k", b"v2", [("id", b"2")]),
    ]
    assert [r.offset for r in scan(settings, {(topic, 0): range(2, 5)}, firsts=True)] == [2]


def test_a_partition_that_cannot_be_read_is_reported_and_the_others_are_read(brokers, topics, topic):
    topics.produce(topic, [{"value": "v", "partition": 0}])
    missing, failed = (unique_name(), 0), set()
    ranges = {missing: range(1), (topic, 0): range(1)}
    found = list(scan(Settings(kafka={"brokers": brokers}), ranges, failed=failed))
    assert ([r.value for r in found], failed) == ([b"v"], {missing})
