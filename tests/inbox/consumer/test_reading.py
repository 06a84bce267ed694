"""What a sink takes from a record: the filter, the formats, the ids and the order check."""

from dataclasses import asdict
from itertools import combinations, product

from relay.config import SinkSettings
from relay.inbox.consumer.records import RecordReader
from tests.inbox.harness import record


def test_the_filter_passes_over_other_types_even_undecodable_ones(new_sink):
    sink = new_sink(event_types=["Paid"], function=lambda event, conn: None)
    outcome = sink.take(
        record("e1", eventType="Placed"),
        record("e2", raw=b"junk", eventType="Placed"),
        record("e3", raw=b"junk"),
        record("e4", eventType="Paid"),
    )
    assert (outcome.filtered, outcome.duplicates, sink.taken(), sink.aside()) == (3, 0, ["e4"], {})


def test_the_filter_does_not_drop_a_record_whose_type_could_not_be_read(new_sink):
    sink = new_sink(event_types=["Paid"])
    broken = record("e1", raw=b"{", **{"content-type": "application/cloudevents+json"})
    assert sink.take(broken, {**record("e2", "B"), "headers": None}).filtered == 0
    assert list(sink.aside().values()) == ["parked", "parked"]


def test_bytes_are_stored_and_handed_over_as_they_are(new_sink):
    records = [record("e1", raw=b"\x00\xff{"), record("e2", raw=b""), record("e3", "A", None)]
    storing = new_sink(format="bytes")
    storing.take(*records)
    query = "SELECT raw, payload FROM inbox_events WHERE consumer_name = %s ORDER BY id"
    assert storing.rows(query, storing.name) == [(b"\x00\xff{", None), (b"", None), (None, None)]

    seen = []
    new_sink(format="bytes", function=lambda event, conn: seen.append(event.payload)).take(*records)
    assert seen == [b"\x00\xff{", b"", None]


def test_ids_come_from_a_named_header_or_payload_field(new_sink):
    sink = new_sink(event_id="payload.meta.id", aggregate_id="header.order")
    outcome = sink.take(
        record("ignored", None, {"meta": {"id": 12345678901234567890123}}, order="A"),
        record("another", None, {"meta": {"id": 12345678901234567890123}}, order="A"),
        record("no id", None, {"meta": {}}, order="A"),
        record(None, None, {"meta": {"id": "behind"}}, order="A"),
        record(None, "key", {"meta": {"id": "keyed"}}),
    )
    query = "SELECT event_id, aggregate_id FROM inbox_events WHERE consumer_name = %s ORDER BY id"
    assert sink.rows(query, sink.name) == [("12345678901234567890123", "A"), ("keyed", "key")]
    assert outcome.duplicates == 1
    assert sink.aside() == {"orders:0:2:1": "parked", "behind": "held"}
    assert "no payload.meta.id" in sink.error_of("behind")

    other = new_sink(event_id="header.message-id", aggregate_id="payload.order")
    other.take(record(None, None, {"order": 7}, **{"message-id": "m1"}))
    assert other.rows(query, other.name) == [("m1", "7")]


def test_a_sequence_below_an_applied_one_is_a_regression(new_sink):
    sink = new_sink(check_order=True)

    def regressions(*events):
        outcome = sink.take(*(record(f"{key}{n}", key, sequence=n) for key, n in events))
        return [(event.id, highest) for event, highest in outcome.regressions]

    assert regressions(("A", 5), ("B", 1), ("A", 3), ("A", 6), ("A", None)) == [("A3", 5)]
    assert regressions(("A", 3), ("A", 4), ("B", 2)) == [("A4", 6)]  # the first is only a repeat
    assert regressions(("C", None)) == []
    assert len(sink.taken()) == 8


def test_a_cloudevent_with_an_id_header_needs_no_content_type(new_sink):
    seen = []
    sink = new_sink(event_types=["Paid"], function=lambda event, conn: seen.append(event))
    sink.take(
        record("e1", raw=b"", ce_type="Paid", ce_id="1", ce_traceparent="00-ab"),
        record("e2", ce_type="Placed"),
    )
    assert [(e.id, e.type, e.raw, e.headers["traceparent"]) for e in seen] == [
        ("e1", "Paid", b"null", "00-ab")
    ]


def test_the_short_way_through_the_reader_gives_what_the_long_way_does():
    names = ["eventType", "ce_type", "ce_id", "ce_source", "ce_traceparent", "ce_tracestate", "content-type"]
    reader, thorough = RecordReader(SinkSettings()), RecordReader(SinkSettings(aggregate_id="header.absent"))
    for count, value in product(range(len(names) + 1), [b"{}", b"", None]):
        for chosen in combinations(names, count):
            parts = ("orders", 0, 0, 0, b"A", value, [(name, name.encode()) for name in ("id", *chosen)])
            assert asdict(reader.read(*parts)) | {"_payload": 0} == asdict(thorough.read(*parts)) | {
                "_payload": 0
            }
