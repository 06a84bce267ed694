"""The pure parts: packing rounds, blaming a record, and choosing the head of each hold."""

from collections import defaultdict

import pytest
from confluent_kafka import KafkaError
from hypothesis import given, settings
from hypothesis import strategies as st

from relay.outbox.batch import Batch, Row, Stop
from relay.outbox.delivery.encoder import Record
from relay.outbox.delivery.producer import TIMED_OUT, UNCONFIRMED, UNSENT, _verdict
from relay.outbox.delivery.rounds import SizeLimits, pack, send_in_rounds

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)

TOO_LARGE, INVALID = KafkaError(KafkaError.MSG_SIZE_TOO_LARGE), KafkaError(KafkaError.INVALID_RECORD)
OUTAGES = [TIMED_OUT, UNSENT, UNCONFIRMED, KafkaError(KafkaError.TOPIC_AUTHORIZATION_FAILED)]
TOPIC_LIMIT = 1000

events = st.lists(
    st.tuples(
        st.sampled_from([b"t", b"u"]),
        st.sampled_from([b"a", b"b", b"c", b"", None]),
        st.integers(1, 1200),
        st.sampled_from([b"good"] * 9 + [b"invalid"]),
    ),
    max_size=40,
)


def row_of(order, topic, key):
    return Row(order, b"", False, topic, key)


def by_aggregate(rows):
    grouped = defaultdict(list)
    for row in rows:
        grouped[row.topic, row.order if row.key is None else row.key].append(row)
    return grouped


@seeded
@given(st.lists(st.integers(1, 100), min_size=1), st.integers(1, 300), st.integers(1, 10))
def test_a_round_is_the_longest_start_of_its_queue_that_fits(sizes, most_bytes, most_records):
    queue = [Record(None, None, {}, size, place) for place, size in enumerate(sizes)]
    fitting = [n for n in range(1, min(len(sizes), most_records) + 1) if sum(sizes[:n]) <= most_bytes]
    assert pack(queue, most_bytes, most_records) == queue[: max(fitting, default=1)]


@seeded
@given(events, st.dictionaries(st.integers(0, 30), st.sampled_from(OUTAGES), max_size=2))
def test_nothing_overtakes_a_failure_and_only_bad_records_are_blamed(events, outages):
    rows, queues, bad, stored, requests = [], defaultdict(list), set(), [], iter(range(10**6))
    for order, (topic, key, size, value) in enumerate(events):
        rows.append(row_of(order, topic, key))
        queues[topic.decode(), order % 2 if key is None else len(key)].append(
            Record(value, key, {}, size, rows[-1])
        )
        if size > TOPIC_LIMIT or value == b"invalid":
            bad.add(rows[-1])

    def broker(batches, _timeout):
        errors = {}
        for partition, batch in batches.items():
            if outage := outages.get(next(requests)):
                errors[partition] = outage
            elif sum(record.size for record in batch) > TOPIC_LIMIT:
                errors[partition] = TOO_LARGE
            elif any(record.value == b"invalid" for record in batch):
                errors[partition] = INVALID
            else:
                stored.extend(record.row for record in batch)
        return errors

    claimed = Batch(rows)
    send_in_rounds(dict(queues), broker, SizeLimits(), 3600, claimed)
    heads = dict(claimed.new_holds())

    assert sorted(claimed.acknowledged) == sorted(stored)
    assert {row for row, stop in heads.items() if stop.state == "parked"} <= bad
    for aggregate, own in by_aggregate(rows).items():
        sent = by_aggregate(stored)[aggregate]
        assert sent == own[: len(sent)]
        assert [row for row in own if row in heads] in ([], own[len(sent) : len(sent) + 1])
        if not outages and sent != own:
            assert heads[own[len(sent)]].state == "parked"


@seeded
@given(events, st.data())
def test_a_hold_starts_at_its_aggregates_first_unacknowledged_row(events, data):
    rows = [row_of(order, topic, key) for order, (topic, key, _, _) in enumerate(events)]
    fates = {row: data.draw(st.sampled_from(["acknowledged", "stopped", "unsent"])) for row in rows}
    claimed = Batch(
        rows,
        acknowledged=[row for row in rows if fates[row] == "acknowledged"],
        stops=[(row, Stop("parked", str(row.order))) for row in reversed(rows) if fates[row] == "stopped"],
    )
    left = by_aggregate(row for row in rows if fates[row] != "acknowledged")
    expected = {
        own[0]: Stop("parked", str(own[0].order)) for own in left.values() if fates[own[0]] == "stopped"
    }
    assert sorted(claimed.new_holds()) == sorted(expected.items())


@pytest.mark.parametrize(
    ("reports", "sent", "verdict"),
    [
        ([7], 1, None),
        ([0, 4], 5, None),
        ([None], 1, UNCONFIRMED),
        ([-1001, -1001], 1, UNCONFIRMED),
        ([0, 3], 5, UNCONFIRMED),
        ([0, 9], 5, UNCONFIRMED),
        ([0], 5, TIMED_OUT),
        ([], 1, TIMED_OUT),
        ([0, TOO_LARGE], 5, TOO_LARGE),
    ],
)
def test_success_is_an_offset_for_every_record(reports, sent, verdict):
    assert _verdict(reports, sent, TIMED_OUT) is verdict
