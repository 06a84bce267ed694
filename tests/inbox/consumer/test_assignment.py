"""A partition is read from its stored offset, whatever the Kafka client had in flight when it was assigned."""

import time

from tests.support.topics import unique_name
from tests.support.waiting import wait_until


def test_a_partition_assigned_behind_a_slow_request_is_read_whole(scene):
    # A broker answers one connection's requests in turn. An idle fetch thus holds back whatever the client
    # asks about the new partitions until after the sink's seek, as a busy broker would.
    later = unique_name()
    sink = scene.start(topics=[scene.topic, later], properties={"fetch.wait.max.ms": 2500})
    scene.send(3)
    scene.wait_caught_up()

    scene.topics.create(later)
    sink.wait_for_log("assigned", total=6)
    # Events must keep coming while that answer, and any retry of its question, are on their way.
    for _ in range(70):
        scene.send(6, topic=later, prefix="B")
        time.sleep(0.05)

    total = "SELECT sum(next_offset) FROM relay.offsets"
    wait_until(lambda: scene.database.value(total) == len(scene.written), what="both topics' ends")
    scene.assert_once_in_order()
