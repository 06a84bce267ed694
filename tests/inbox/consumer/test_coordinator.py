"""Asking about a consumer group while its coordinator is out of reach."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from relay.config import Settings
from relay.errors import KafkaUnavailable
from relay.kafka.cluster import Cluster
from relay.kafka.groups import members_of, read_groups
from tests.support.proxy import Proxy
from tests.support.topics import unique_name
from tests.support.waiting import wait_until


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


QUESTIONS = {
    "members": lambda cluster, group, topic: members_of(cluster, group) == 0,
    "readers": lambda cluster, group, topic: list(read_groups(cluster, [group], [topic])) == [[]],
    "commit": lambda cluster, group, topic: (
        cluster.ask_coordinator("commit", group=group, offsets=[(topic, 0, 0, "")]) == []
    ),
}


@pytest.mark.parametrize("question", QUESTIONS)
def test_nor_does_a_question_about_a_groups_members(brokers, topic, question):
    """These are what `status`, `offsets`, `trace` and `topic` ask."""
    with Proxy(int(brokers.rpartition(":")[2])) as link:
        settings = Settings.model_validate({"kafka": {"brokers": f"127.0.0.1:{link.port}"}})
        cluster, group = Cluster(settings, timeout=0.5), unique_name()
        link.silence()
        kept_by_another_thread = cluster.admin
        with pytest.raises(KafkaUnavailable):
            QUESTIONS[question](cluster, group, topic)
        link.restore()
        assert topic in kept_by_another_thread.list_topics(topic, timeout=60).topics
        cluster.timeout = 60
        assert QUESTIONS[question](cluster, group, topic)


def test_a_client_that_dies_is_an_outage_for_the_command(brokers):
    def askers():
        children = psutil.Process().children()
        return [
            child
            for child in children
            if child.status() != psutil.STATUS_ZOMBIE and "coordinator.py" in " ".join(child.cmdline())
        ]

    with Proxy(int(brokers.rpartition(":")[2])) as link, ThreadPoolExecutor(1) as thread:
        settings = Settings.model_validate({"kafka": {"brokers": f"127.0.0.1:{link.port}"}})
        link.silence()
        asked = thread.submit(members_of, Cluster(settings, timeout=60), unique_name())
        [child] = wait_until(askers)
        child.kill()
        with pytest.raises(KafkaUnavailable, match="coordinator ended with -9"):
            asked.result()
