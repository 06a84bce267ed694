"""Parking on the sink's side, in one process and without Kafka."""

import itertools
import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from relay.inbox.consumer.records import UNREADABLE_HEADERS
from tests.inbox.harness import record
from tests.support.waiting import wait_until


def junk(id, key="A"):
    return record(id, key, raw=b"junk")


def test_a_parked_record_is_kept_whole(new_sink):
    sink = new_sink()
    headers = [("id", b"e1"), ("twice", b"1"), ("twice", b"\xff\x00"), ("null", None), ("", b"")]
    sink.take({"key": b"\x00\xfe", "value": b"\x00\xff{", "headers": headers}, junk(None, None))
    query = (
        "SELECT key, value, header_names, header_values FROM relay.sink_events WHERE sink = %s ORDER BY id"
    )
    assert sink.rows(query, sink.name) == [
        (b"\x00\xfe", b"\x00\xff{", [name.encode() for name, _ in headers], [value for _, value in headers]),
        (None, b"junk", None, None),
    ]
    assert "not JSON" in sink.error_of("e1")


def test_retries_back_off_up_to_a_limit_and_then_wait_for_an_operator(new_sink):
    tried = []

    def fails(event, conn):
        tried.append(event.id)
        raise ValueError(f"try {len(tried)}")

    sink = new_sink(function=fails, retry={"attempts": 5, "backoff": "1h", "max_backoff": "4h"})
    sink.take(record("e1"), record("e2"))
    for attempts, hours in enumerate([1, 2, 4, 4], 1):
        assert sink.retry_once() is None
        (entry,) = sink.entries("e1")
        assert (entry.attempts, entry.error.split(" (")[0]) == (attempts, f"ValueError: try {attempts}")
        assert hours / 2 <= (entry.retry_at - entry.since).total_seconds() / 3600 <= hours + 0.1
        sink.retry_all()  # in place of the wait
    (entry,) = sink.entries("e1")
    assert (entry.attempts, entry.retry_at) == (5, None)
    assert tried == ["e1"] * 5


def test_with_hold_off_later_events_pass(new_sink):
    sink = new_sink(hold=False)
    sink.take(junk("e1"), record("e2"), junk("e3"))
    sink.take(record("e4"))
    assert (sink.taken(), sink.aside()) == (["e2", "e4"], {"e1": "parked", "e3": "parked"})


def test_a_retry_reads_the_record_with_the_settings_of_today(new_sink):
    sink = new_sink()
    sink.take(junk("e1"), junk("e2"))
    new_sink(name=sink.name, format="bytes").retry_all()
    assert (sink.taken(), sink.aside()) == (["e1", "e2"], {})


def test_a_hold_is_of_one_sink_topic_and_aggregate(new_sink):
    sink, other = new_sink(), new_sink()
    sink.take(junk("e1"), junk("keyless", None), record("e2", None))
    (elsewhere,) = sink.read([record("e3")])
    elsewhere.topic = "refunds"
    sink.write([elsewhere])
    other.take(record("e4"))
    assert (sink.taken(), other.taken()) == (["e2", "e3"], ["e4"])


def test_a_repeat_of_a_parked_held_or_discarded_record_is_a_duplicate(new_sink):
    sink = new_sink()
    records = [record("e0"), junk("e1"), record("e2"), record("e3")]
    sink.take(*records)
    assert sink.take(*records).duplicates == 4
    assert sink.aside() == {"e1": "parked", "e2": "held", "e3": "held"}

    assert sink.parked.discard(sink.entries("e1", "e2"), None) == 2
    sink.retry_due()
    assert sink.take(*records, record("e1")).duplicates == 5
    assert (sink.taken(), sink.aside()) == (["e0", "e3"], {})


def test_a_discarded_event_costs_later_batches_no_lookup_of_their_ids(new_sink):
    sink = new_sink()
    sink.take(junk("e1"))
    sink.parked.discard(sink.entries("e1"), None)
    sink.retry_due()

    def index_scans():
        sink.rows("SELECT pg_stat_force_next_flush()")
        query = "SELECT idx_scan + seq_scan FROM pg_stat_user_tables WHERE relname = 'sink_events'"
        return sink.column(query)[0]

    before = index_scans()
    assert sink.take(*(record(f"later-{n}") for n in range(200)), record("e1")).duplicates == 1
    assert index_scans() - before <= 2


def test_a_repeat_is_a_duplicate_after_a_correction_gave_its_event_an_id(new_sink):
    sink = new_sink(event_id="payload.id")
    first, again = sink.read([junk(None)] * 2)
    again.id = first.id
    sink.write([first])
    sink.parked.correct(sink.entries()[0], b'{"id": "e1"}')
    sink.retry_due()
    assert sink.write([again]).duplicates == 1
    assert (sink.taken(), sink.aside()) == (["e1"], {})


def test_only_an_operator_applies_a_record_without_its_unreadable_headers(new_sink):
    sink = new_sink(retry={"attempts": 9, "backoff": 0})
    sink.take(junk("e1"), {**record("lost"), "headers": None}, record("e3"))
    sink.parked.discard(sink.entries("e1"), None)
    sink.retry_due()
    assert (sink.taken(), sink.error_of("e3")) == ([], UNREADABLE_HEADERS)
    sink.retry_all()
    assert sink.taken() == ["orders:0:1:1", "e3"]


_NOISE = random.Random(1).randbytes(6000).hex()  # does not compress to what an index takes
REFUSED = {
    "not UTF-8": {"raw": b'"\xff"'},
    "empty": {"raw": b""},
    "NUL": {"raw": b'"\x00"'},
    "escaped NUL": {"raw": rb'"\u0000"'},
    "lone surrogate": {"raw": rb'"\ud800"'},
    "huge number": {"raw": b"1e999999"},
    "many digits": {"raw": b"9" * 200_000},
    "NaN": {"raw": b"NaN"},
    "deep": {"raw": b"[" * 200_000 + b"]" * 200_000},
    "long id": {"id": _NOISE},
}
ODD = {
    "NUL in the id": {"id": "a\0b"},
    "binary id": {"id": b"\xff"},
    "longest id": {"id": _NOISE[:1024]},
    "binary key": {"key": b"\x00\xff"},
    "binary headers": {"eventType": b"\x00", "note": b"\xed\xa0\x80", "traceparent": b"\x00\xff"},
    "odd sequence and time": {"sequence": "9" * 5000, "occurredAt": "yesterday"},
}


@pytest.mark.parametrize("kind", ["store", "upsert", "sql", "python"])
def test_whatever_kafka_can_carry_is_stored_or_parked_whole(db, new_sink, tmp_path, kind):
    db.execute("CREATE TABLE view (id text PRIMARY KEY, payload jsonb, headers jsonb, sequence bigint)")
    (tmp_path / "h.sql").write_text(
        "INSERT INTO view VALUES (%(event_id)s, %(payload)s, %(headers)s, %(sequence)s)"
    )
    columns = {"id": "event_id", "payload": "payload", "headers": "headers", "sequence": "sequence"}

    def python(event, conn):
        conn.execute("INSERT INTO view VALUES (%s, %s)", [event.id, json.dumps(event.payload)])

    handlers = {
        "store": {},
        "upsert": {"upsert": {"table": "view", "key": ["id"], "columns": columns}},
        "sql": {"sql": tmp_path / "h.sql"},
        "python": {"function": python},
    }
    sink = new_sink(**handlers[kind], check_order=True)
    refused = [record(**{"id": name, "key": name, **fields}) for name, fields in REFUSED.items()]
    odd = [record(**{"id": name, "key": name, **fields}) for name, fields in ODD.items()]
    good = [record(f"good{n}", f"G{n}") for n in range(len(refused))]
    records = [*itertools.chain(*zip(good, refused, strict=True)), *odd]
    sink.take(*records)
    sink.retry_all()

    assert [entry.aggregate_id for entry in sink.entries()] == list(REFUSED)
    kept = sink.column("SELECT value FROM relay.sink_events WHERE sink = %s ORDER BY id", sink.name)
    assert kept == [r["value"] for r in refused]
    assert len(sink.taken()) == len(good) + len(odd)
    assert sink.parked.discard(sink.entries(), None) == len(REFUSED)  # the audit log takes them too
    assert sink.take(*records).duplicates == len(records)


def test_a_key_too_long_for_the_read_models_index_is_parked(db, new_sink):
    db.execute("CREATE TABLE view (id text PRIMARY KEY)")
    sink = new_sink(upsert={"table": "view", "key": ["id"], "columns": {"id": "payload.id"}})
    sink.take(
        record("e1", _NOISE, {"id": _NOISE}),
        record("e2", _NOISE, {"id": "x"}),
        record("e3", "B", {"id": "y"}),
    )
    assert (sink.taken(), sink.aside()) == (["e3"], {"e1": "parked", "e2": "held"})


def test_a_discard_waits_for_the_retry_in_progress(db, new_sink):
    def handler(event, conn):
        conn.execute("INSERT INTO effects (what) VALUES (%s)", [1 / event.payload])

    sink = new_sink(function=handler)
    operator = new_sink(name=sink.name)
    sink.take(record("e1", "A", 0))
    found = operator.entries()
    operator.parked.correct(found[0], b"1")

    def blocked(local):
        return db.value("SELECT pg_blocking_pids(%s)", [local.conn.info.backend_pid])

    gate = db.connect()
    gate.execute("LOCK effects")
    with ThreadPoolExecutor() as pool:
        pool.submit(sink.retry_due)
        wait_until(lambda: blocked(sink))
        discarding = pool.submit(operator.parked.discard, found, None)
        wait_until(lambda: blocked(operator))
        gate.rollback()
    assert (discarding.result(), sink.taken()) == (0, ["e1"])


_NEW = st.tuples(st.sampled_from("AB"), st.sampled_from(["good", "good", "good", "fails"]))
_PICK = st.integers(0, 30)
_STEPS = st.one_of(
    st.tuples(
        st.just("batch"), st.lists(_NEW | _NEW | _PICK, min_size=2, max_size=8)
    ),  # a number is a repeat
    st.tuples(st.sampled_from(["mend", "mend", "discard", "release"]), _PICK),
)


@pytest.mark.parametrize("form", ["one", "batch"])
def test_through_any_history_each_event_takes_effect_once_and_in_order(new_sink, form):
    failing, numbers = set(), itertools.count()

    def handler(event, conn):
        conn.execute("INSERT INTO effects (what) VALUES (%s)", [event.id])
        assert event.id not in failing

    each = (
        {"function": handler}
        if form == "one"
        else {"batch_function": lambda es, c: [handler(e, c) for e in es]}
    )
    sink = new_sink(**each)

    def check_state(sent, discarded):
        """Of each aggregate's events, the first ones have taken effect and the rest wait in order."""
        done, entries = sink.column("SELECT what FROM effects ORDER BY n"), sink.entries()
        assert not failing & set(done)
        for key in "AB":
            expected = [id for id in sent if id[0] == key and id not in discarded]
            waiting = [entry for entry in entries if entry.aggregate_id == key]
            assert [id for id in done if id[0] == key] + [entry.event_id for entry in waiting] == expected
            assert all(entry.state == "held" for entry in waiting[1:])
            for head in waiting[:1]:
                assert head.event_id in failing or head.retry_at  # it is to blame, or about to be tried
        return entries

    @settings(
        max_examples=30,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.lists(_STEPS, min_size=6, max_size=14))
    def check(steps):
        sink.conn.execute("DELETE FROM effects")
        sent, discarded, entries = [], set(), []
        for action, argument in [("batch", [("A", "fails")]), *steps]:
            if action == "batch":
                ids = []
                for item in argument:
                    if isinstance(item, tuple):
                        sent.append(f"{item[0]}{next(numbers)}")
                        failing.update(sent[-1:] * (item[1] == "fails"))
                    ids.append(sent[-1] if isinstance(item, tuple) else sent[item % len(sent)])
                sink.take(*(record(id, id[0]) for id in ids))
            elif action == "release":
                sink.retry_once(most=1 + argument % 4)
            elif action == "mend" and (parked := [entry for entry in entries if entry.state == "parked"]):
                failing.discard(parked[argument % len(parked)].event_id)
                sink.parked.retry(parked)
                sink.retry_once()
            elif action == "discard" and entries:
                discarded.add((entry := entries[argument % len(entries)]).event_id)
                assert sink.parked.discard([entry], None) == 1
            entries = check_state(sent, discarded)
        failing.clear()
        sink.retry_all()
        assert check_state(sent, discarded) == []
        assert sink.column("SELECT count(*) FROM relay.sink_holds WHERE sink = %s", sink.name) == [0]

    check()


@pytest.mark.parametrize("handles", [False, True])
def test_a_large_batch_with_a_few_repeats_applies_each_event_once(new_sink, handles):
    """Such a batch is first inserted without ON CONFLICT."""
    handled = []
    sink = new_sink(function=(lambda event, _conn: handled.append(event.id)) if handles else None)
    records = [record(f"e{n}", f"A{n % 7}") for n in range(1800)]
    assert [sink.take(*batch).duplicates for batch in (records[:600], records[590:1200], records[1195:])] == [
        0,
        10,
        5,
    ]
    assert sink.taken() == [f"e{n}" for n in range(1800)]
    assert handled == sink.taken() * handles


def test_a_run_of_bad_events_leaves_nothing_behind_and_the_good_ones_after_it_commit(new_sink):
    def handler(event, conn):
        conn.execute("INSERT INTO effects (what) VALUES (%s)", [event.id])
        conn.execute("SELECT 1 / %s", [event.payload])

    sink = new_sink(function=handler)
    good = [f"e{n}" for n in (40, 41, 90)]
    sink.take(*(record(f"e{n}", f"A{n}", int(f"e{n}" in good)) for n in range(120)))
    assert sink.column("SELECT what FROM effects ORDER BY n") == sink.taken() == good
    assert list(sink.aside().values()) == ["parked"] * 117
