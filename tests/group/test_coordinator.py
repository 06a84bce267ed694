"""Asking for a group's offsets while its coordinator is out of reach."""

import pytest

from relay.config import Settings
from relay.errors import KafkaUnavailable
from relay.kafka import Cluster
from tests.support.proxy import Proxy
from tests.support.topics import unique_name


def test_a_question_that_timed_out_leaves_nothing_to_go_off_when_kafka_returns(brokers, topic):
    """Through the admin client, this ended the process with a failed assertion."""
    with Proxy(int(brokers.rpartition(":")[2])) as link:
        settings = Settings.model_validate({"kafka": {"brokers": f"127.0.0.1:{link.port}"}})
        cluster, group = Cluster(settings, timeout=0.5), unique_name()
        link.silence()
        kept_by_another_thread = cluster.admin
        with pytest.raises(KafkaUnavailable):
            cluster.group_offsets(group, [(topic, 0)])
        link.restore()
        assert topic in kept_by_another_thread.list_topics(topic, timeout=60).topics
        cluster.timeout = 60
        assert cluster.group_offsets(group, [(topic, 0)]) == {}
