"""A known id with other content, as after the restore of a source that counts its event ids."""

import json

import pytest
from structlog.testing import capture_logs

from relay.runtime import metrics
from tests.inbox.harness import record

FIRST = record("1", "A", {"total": 5}, eventType="Paid", occurredAt="2026-01-01T00:00:00Z")
OTHERS = {
    "payload": record("1", "A", {"total": 6}, eventType="Paid", occurredAt="2026-01-01T00:00:00Z"),
    "aggregate": record("1", "B", {"total": 5}, eventType="Paid", occurredAt="2026-01-01T00:00:00Z"),
    "type": record("1", "A", {"total": 5}, eventType="Sent", occurredAt="2026-01-01T00:00:00Z"),
    "time": record("1", "A", {"total": 5}, eventType="Paid", occurredAt="2026-01-02T00:00:00Z"),
}


def counted(sink):
    return metrics.ID_COLLISIONS.labels(sink.name)._value.get()


@pytest.mark.parametrize("same_batch", [False, True])
@pytest.mark.parametrize("differs_in", OTHERS)
def test_a_collision_is_dropped_logged_and_counted(new_sink, differs_in, same_batch):
    sink, records = new_sink(), [FIRST, OTHERS[differs_in]]
    with capture_logs() as lines:
        for batch in [records] if same_batch else [records[:1], records[1:]]:
            sink.take(*batch)
    assert (sink.taken(), sink.aside(), counted(sink)) == (["1"], {}, 1)
    assert [line["event_id"] for line in lines if line["event"] == "id_collision"] == ["1"]


@pytest.mark.parametrize("choice", [{}, {"on_id_collision": "park"}])
def test_a_repeat_is_no_collision(new_sink, choice):
    sink = new_sink(**choice)
    sink.take(FIRST, FIRST)
    sink.take(FIRST, record("1", "A", {"total": 5}, eventType="Paid"))
    assert (sink.taken(), sink.aside(), counted(sink)) == (["1"], {}, 0)


def test_a_parked_collision_holds_its_aggregate_and_is_applied_once_on_a_retry(new_sink):
    sink = new_sink(on_id_collision="park")
    sink.take(FIRST)
    sink.take(OTHERS["payload"], record("2", "A"), record("3", "B"))
    [renamed] = [id for id, state in sink.aside().items() if state == "parked"]
    assert renamed.startswith("1~")
    assert (sink.taken(), counted(sink)) == (["1", "3"], 1)

    sink.retry_all()
    sink.take(OTHERS["payload"], FIRST)
    assert (sink.taken(), sink.aside()) == (["1", "3", renamed, "2"], {})


def test_a_repeat_is_no_collision_after_the_sinks_settings_or_the_publishers_format_changed(new_sink):
    payload = {"customer": "C"}
    sink = new_sink()
    sink.take(record("1", "A", payload), record("2", "A", payload))
    regrouped = new_sink(name=sink.name, aggregate_id="payload.customer", on_id_collision="park")
    regrouped.take(record("1", "A", payload))
    unwrapping = new_sink(name=sink.name, format="connect", on_id_collision="park")
    unwrapping.take(record("2", '"A"', json.dumps(payload)))
    assert (sink.taken(), sink.aside(), counted(sink)) == (["1", "2"], {}, 0)
