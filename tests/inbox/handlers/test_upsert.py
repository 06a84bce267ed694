"""The upsert handler."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from relay.errors import ConfigError
from tests.inbox.harness import record
from tests.support.waiting import wait_until

TABLE = "CREATE TABLE view (id bigint PRIMARY KEY, version bigint, a text DEFAULT 'unset', b integer)"
COLUMNS = {"id": "aggregate_id", "version": "payload.v", "a": "payload.a", "b": "payload.b"}


def upsert(columns=COLUMNS, **more):
    return {"table": "view", "key": ["id"], "version": "version", "columns": columns, **more}


def test_values_are_cast_to_their_columns(db, new_sink):
    db.execute("""
        CREATE TYPE mood AS ENUM ('calm'); CREATE DOMAIN price AS numeric(30, 2) CHECK (VALUE > 0);
        CREATE TABLE view (
            id uuid PRIMARY KEY, total price, paid boolean, day date, at timestamptz, naive timestamp,
            mood mood, tags text[], sizes int[], item jsonb, whole json, first text, code char(3), tenant int,
            type text, occurred timestamptz, place bigint, raw text, touched timestamptz,
            token text NOT NULL DEFAULT gen_random_uuid(), "Odd %s ""name"" too" text)
    """)
    names = ["total", "paid", "day", "at", "naive", "mood", "tags", "sizes", "code", "token"]
    columns = {name: f"payload.{name}" for name in names} | {
        "id": "aggregate_id",
        "item": "payload.items.0",
        "whole": "payload",
        "first": "payload.items.0.sku",
        "tenant": "header.x.tenant",
        "type": "event_type",
        "occurred": "occurred_at",
        "place": "offset",
        "raw": "raw",
        "touched": "now",
        'Odd %s "name" too': "payload.it's {odd}, %s",
    }
    sink = new_sink(upsert=upsert(columns, version=None))
    raw = b"""{"total": 12345678901234567890.125, "paid": true, "day": "2026-01-02", "at": "2026-01-02T03:00:00",
        "naive": "2026-01-02T05:00:00+02:00", "mood": "calm", "tags": ["a,b", null], "sizes": [], "code": "abc",
        "items": [{"sku": "\\u00e9"}], "it's {odd}, %s": "fine"}"""
    headers = {"x.tenant": 7, "eventType": "Paid", "occurredAt": "2026-01-02T03:00:00Z"}
    sink.conn.execute("SET TimeZone = 'Asia/Tokyo'")
    sink.take(record("e1", "0e4ad2b2-6f0e-4d7a-9a39-1d5f3c7e8a10", raw=raw, **headers))

    assert sink.entries() == []
    three = datetime(2026, 1, 2, 3, tzinfo=UTC)
    assert sink.rows("SELECT total, paid, day, at, naive, mood, tags, sizes, item FROM view") == [
        (
            *(Decimal("12345678901234567890.13"), True, date(2026, 1, 2), three, three.replace(tzinfo=None)),
            *("calm", ["a,b", None], [], {"sku": "é"}),
        )
    ]
    assert sink.rows("SELECT whole->>'mood', first, code, tenant, type, occurred, place, raw FROM view") == [
        ("calm", "é", "abc", 7, "Paid", three, 0, raw.decode())
    ]
    assert sink.rows('SELECT touched <= now(), length(token), "Odd %s ""name"" too" FROM view') == [
        (True, 36, "fine")
    ]


def test_absent_keeps_and_null_clears(db, new_sink):
    db.execute(TABLE)
    sink = new_sink(
        upsert=upsert({"id": "aggregate_id", "a": "payload.a", "b": "payload.in.b"}, version=None)
    )
    steps = [
        ({}, ("unset", None)),
        ({"a": "x", "in": {"b": 1}}, ("x", 1)),
        ({"in": {}}, ("x", 1)),
        ({"a": None}, (None, 1)),
        ({"in": None}, (None, None)),
    ]
    for number, (payload, row) in enumerate(steps):
        sink.take(record(number, "1", payload))
        assert sink.rows("SELECT a, b FROM view") == [row]


@pytest.mark.parametrize(
    ("kind", "source", "versions"),
    [
        ("numeric", "payload.v", [9, 10, 10.0, 9.5, 11]),
        (
            "timestamptz",
            "payload.v",
            [f"2026-01-02T{t}" for t in ("01:00Z", "02:00Z", "04:00+02", "03:00+02", "03:00")],
        ),
        ("bigint", "sequence", [9, 10, 10, 2, 11]),
    ],
)
def test_an_older_or_equal_version_changes_nothing_and_is_counted(db, new_sink, kind, source, versions):
    db.execute(f"CREATE TABLE view (id bigint PRIMARY KEY, version {kind}, b integer)")
    sink = new_sink(upsert=upsert({"id": "aggregate_id", "version": source, "b": "payload.b"}))
    seen = []
    for n, version in enumerate(versions):
        stale = sink.take(record(n, "1", {"v": version, "b": n}, sequence=version)).stale
        seen.append((stale, *sink.column("SELECT b FROM view")))
    assert seen == [(0, 0), (0, 1), (1, 1), (1, 1), (0, 4)]


def test_a_value_that_does_not_fit_parks_its_event_alone(db, new_sink):
    db.execute(
        "CREATE TABLE view (id bigint PRIMARY KEY, version int, a varchar(3) NOT NULL, b int CHECK (b > 0))"
    )
    sink = new_sink(upsert=upsert())
    bad = {
        "cast": ("1", {"v": 1, "a": "x", "b": "many"}, "invalid input syntax"),
        "long": ("2", {"v": 1, "a": "four"}, "too long"),
        "check": ("3", {"v": 1, "a": "x", "b": 0}, "check constraint"),
        "null": ("4", {"v": 1}, "not-null"),
        "version": ("5", {"v": None, "a": "x"}, "has no payload.v"),
        "key": (None, {"v": 1, "a": "x"}, "has no aggregate_id"),
    }
    good = [record(f"good{n}", str(n), {"v": 1, "a": "x"}) for n in range(10, 16)]
    mixed = zip(good, (record(id, key, payload) for id, (key, payload, _) in bad.items()), strict=True)
    sink.take(*itertools.chain(*mixed), record("later", "1", {"v": 2, "a": "x"}))
    assert sink.column("SELECT id FROM view ORDER BY id") == list(range(10, 16))
    assert sink.aside() == {**dict.fromkeys(bad, "parked"), "later": "held"}
    for id, (_, _, why) in bad.items():
        assert why in sink.error_of(id)


def test_a_composite_key_and_a_table_of_keys_alone(db, new_sink):
    db.execute("CREATE TABLE view (tenant text, id bigint, PRIMARY KEY (id, tenant))")
    columns = {"tenant": "header.tenant", "id": "aggregate_id"}
    sink = new_sink(upsert=upsert(columns, key=["tenant", "id"], version=None))
    sink.take(record(1, "1", tenant="x"), record(2, "1", tenant="y"), record(3, "1", None, tenant="x"))
    sink.take(record(4, "1", tenant="y"), record(5, "2", raw=b"{", tenant="y"))
    assert (sink.rows("TABLE view"), sink.aside()) == ([("y", 1)], {"5": "parked"})


_FIELDS = {"a": st.sampled_from([None, "x", "y"]), "b": st.none() | st.integers(0, 9)}
# An event: its key as it is spelled, its version, its payload or None, and whether a batch ends with it.
_EVENTS = st.tuples(
    st.sampled_from(["1", "01", "2"]),
    st.integers(1, 6),
    st.integers(0, 4).flatmap(lambda n: st.fixed_dictionaries({}, optional=_FIELDS) if n else st.none()),
    st.integers(0, 5).map(lambda n: n == 5),
)


@pytest.mark.parametrize(
    ("key", "version"), [("aggregate_id", "sequence"), ("payload.id", "payload.v"), ("aggregate_id", None)]
)
def test_a_batch_equals_its_events_one_by_one(db, new_sink, key, version):
    db.execute(TABLE)
    columns = {**COLUMNS, "id": key, "version": version or "sequence"}
    sink, ids = new_sink(upsert=upsert(columns, version=version and "version")), itertools.count()

    @settings(
        max_examples=60,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.lists(_EVENTS, min_size=4, max_size=16))
    def check(events):
        sink.conn.execute("DELETE FROM view")
        rows, expected_stale, stale, batch = {}, 0, 0, []
        for place, (spelled, v, payload, ends_batch) in enumerate(events, 1):
            row = rows.get(int(spelled))
            has_version = version == "sequence" or (version and payload is not None)
            if row and has_version and v <= row["version"]:
                expected_stale += 1
            elif payload is None:
                rows.pop(int(spelled), None)
            else:
                rows[int(spelled)] = (row or {"a": "unset", "b": None}) | payload | {"version": v}
            whole = None if payload is None else {**payload, "id": spelled, "v": v}
            record_key = None if whole and key == "payload.id" else spelled
            batch.append(record(next(ids), record_key, whole, sequence=v))
            if ends_batch or place == len(events):
                stale += sink.take(*batch).stale
                batch = []
        assert sink.rows("TABLE view ORDER BY id") == [
            (id, row["version"], row["a"], row["b"]) for id, row in sorted(rows.items())
        ]
        assert stale == expected_stale

    check()
    assert sink.aside() == {}


@pytest.mark.parametrize(
    ("theirs", "row", "stale"),
    [
        ("INSERT INTO view VALUES (2, 4, 'theirs', 4)", (2, 5, "theirs", 5), 0),
        ("DELETE FROM view", (1, 5, "unset", 5), 0),
        ("UPDATE view SET version = 4, a = 'theirs'", (1, 5, "theirs", 5), 0),
        ("UPDATE view SET version = 6", (1, 6, "old", 1), 1),
    ],
)
def test_another_writer_of_the_same_row_loses_and_parks_nothing(db, new_sink, theirs, row, stale):
    db.execute(f"{TABLE}; INSERT INTO view VALUES (1, 1, 'old', 1)")
    sink, other = new_sink(upsert=upsert()), db.connect()
    other.execute(theirs)
    with ThreadPoolExecutor() as pool:
        taking = pool.submit(sink.take, record("e1", str(row[0]), {"v": 5, "b": 5}))
        wait_until(lambda: db.value("SELECT pg_blocking_pids(%s)", [sink.conn.info.backend_pid]))
        other.commit()
    assert (taking.result().stale, sink.aside()) == (stale, {})
    assert sink.rows("SELECT * FROM view WHERE id = %s", row[0]) == [row]


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"table": "veiw"}, "there is no table veiw"),
        ({"columns": {**COLUMNS, "verson": "now"}}, "no column 'verson'. Did you mean 'version'"),
        ({"columns": {**COLUMNS, "a": "paylod.a"}}, "'paylod.a' is not a source"),
        ({"columns": {**COLUMNS, "b": "now"}}, "cannot be written"),
        ({"columns": {**COLUMNS, "version": "now"}}, "neither key nor version"),
        ({"columns": {"id": "aggregate_id", "version": "sequence"}}, "'b' is NOT NULL with no default"),
        ({"key": ["b"]}, 'ADD UNIQUE ("b")'),
        ({"version": "a"}, "a number or timestamp column"),
    ],
)
def test_wrong_settings_are_refused_at_start(db, new_sink, change, why):
    db.execute(f"{TABLE}; ALTER TABLE view ALTER b SET NOT NULL")
    with pytest.raises(ConfigError) as raised:
        new_sink(upsert=upsert() | change)
    assert why in str(raised.value)
