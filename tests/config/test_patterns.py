"""What a topic pattern matches, and what is said about a bad one."""

import pytest

from relay import config
from relay.config.patterns import matches
from relay.errors import ConfigError


def load(**sink):
    return config.load(None, {("sinks", "view", key): value for key, value in sink.items()}, environment={})


@pytest.mark.parametrize(
    ("entry", "topic", "expected"),
    [
        ("outbox.event.*", "outbox.event.order", True),
        ("outbox.event.*", "outbox.event.order.v2", True),
        ("outbox.event.*", "outbox.event", False),
        ("outbox.event.*", "outbox-event-order", False),
        ("outbox.event.*", "old.outbox.event.order", False),
        ("outbox.event.*", "Outbox.event.order", False),
        ("*.orders", "eu.orders", True),
        ("*.orders", "eu.orders.dlq", False),
        ("orders-v?", "orders-v2", True),
        ("orders-v?", "orders-v10", False),
        ("orders", "orders-v2", False),
        ("*", "orders", True),
        ("*", "__consumer_offsets", False),
        ("_*", "__transaction_state", False),
        ("??consumer_offsets", "__consumer_offsets", False),
        ("*", "_schemas", False),
        ("_staging.*", "_staging.orders", True),
    ],
)
def test_matching(entry, topic, expected):
    assert matches(entry, topic) is expected


def test_names_and_patterns_mix():
    assert load(topics="payments, outbox.event.*").sinks["view"].topics == ["payments", "outbox.event.*"]


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("^outbox.event.*", "regular expression"),
        (r"outbox\.event\..*", "regular expression"),
        ("outbox.event..*", "regular expression"),
        ("outbox.event.(order|payment)", "regular expression"),
        ("outbox.event.+", "regular expression"),
        ("tenant-.*", "regular expression"),
        (".*", "regular expression"),
        ("tenant-[0-9]*", "an entry of its own"),
        ("outbox.{order,payment}", "an entry of its own"),
        ("outbox event.*", "a pattern has up to 249"),
        ("x" * 249 + "*", "a pattern has up to 249"),
        ("__*", "internal topics"),
        ("outbox/event", "a topic name has"),
    ],
)
def test_a_bad_entry_is_refused_with_its_cause(entry, cause):
    with pytest.raises(ConfigError, match=rf"sinks\.view\.topics.*{cause}"):
        load(topics=["orders", entry])


def test_sagas_need_a_name_to_reply_to():
    with pytest.raises(ConfigError, match="must be a name, not a pattern"):
        load(topics=["replies.*"], sagas=True)
    assert load(topics=["replies", "replies.*"], sagas=True)
