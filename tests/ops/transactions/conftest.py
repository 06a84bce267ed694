import contextlib

import pytest
from confluent_kafka import Producer

from tests.outbox.conftest import new_rig  # noqa: F401
from tests.outbox.transactions.conftest import new_scene, scene  # noqa: F401
from tests.support.states import record
from tests.support.topics import unique_name
from tests.support.waiting import wait_until


@pytest.fixture
def transaction(brokers, topic):
    """Another producer's transaction, which is open in the body and ends as `commit` says."""

    @contextlib.contextmanager
    def opened(*events, commit=False):
        own = {"transactional.id": unique_name(), "transaction.timeout.ms": 120_000}
        producer = Producer({"bootstrap.servers": brokers, "log_level": 0} | own)
        producer.cluster_id(60)
        producer.init_transactions(60)
        producer.begin_transaction()
        for event in events:
            producer.produce(topic, **record(event))
        assert producer.flush(60) == 0
        yield
        (producer.commit_transaction if commit else producer.abort_transaction)(60)

    return opened


@pytest.fixture
def abort(transaction, topics, topic):
    """Leaves aborted records of these events in the topic, and their marker."""

    def send(*events):
        with transaction(*events):
            end = topics.count(topic)
        wait_until(lambda: topics.count(topic) > end, what="the marker")

    return send
