"""An upsert's deletes, epochs, constants, identity keys, nested arrays and child tables."""

import itertools
from datetime import UTC, date, datetime

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from relay.errors import ConfigError
from tests.inbox.harness import record

TABLES = """
DROP TABLE IF EXISTS lines;
CREATE TABLE view (id bigint PRIMARY KEY, version bigint, status text);
CREATE TABLE lines (
  order_id bigint NOT NULL REFERENCES view, line integer, sku text NOT NULL, quantity integer DEFAULT 1, seen bigint,
  PRIMARY KEY (order_id, line))
"""
LINES = {
    "table": "lines",
    "from": "payload.items",
    "parent": {"order_id": "id"},
    "columns": {"line": "index", "sku": "item.sku", "quantity": "item.n", "seen": "payload.v"},
}
ORDERS = {
    "table": "view",
    "key": ["id"],
    "version": "version",
    "columns": {"id": "aggregate_id", "version": "payload.v", "status": "payload.status"},
    "delete_on": ["Deleted"],
    "children": [LINES],
}


def upsert(**columns):
    return {"table": "view", "key": ["id"], "columns": {"id": "aggregate_id"} | columns}


def test_an_array_replaces_its_parents_rows(db, new_sink):
    db.execute(TABLES)
    sink = new_sink(upsert=ORDERS)
    sink.take(record("other", "2", {"v": 1, "items": [{"sku": "z"}]}))
    both = [(0, "a", 2, 1), (1, "b", 1, 1)]
    steps = [
        ({"v": 1, "items": [{"sku": "a", "n": 2}, {"sku": "b"}]}, both),
        ({"v": 2}, both),
        ({"v": 2, "items": []}, both),
        ({"v": 3, "items": [{"sku": "c", "n": None}]}, [(0, "c", None, 3)]),
        ({"v": 4, "items": None}, []),
    ]
    for number, (payload, lines) in enumerate(steps):
        sink.take(record(number, "1", payload))
        assert sink.rows("SELECT line, sku, quantity, seen FROM lines WHERE order_id = 1 ORDER BY 1") == lines
    assert sink.column("SELECT sku FROM lines") == ["z"]


@pytest.mark.parametrize(
    ("items", "error"), [({"sku": "a"}, "payload.items is not an array"), ([{}], '"sku"')]
)
def test_a_bad_array_parks_its_event_and_changes_neither_table(db, new_sink, items, error):
    db.execute(TABLES)
    sink = new_sink(upsert=ORDERS)
    sink.take(
        record("good", "1", {"v": 1, "items": [{"sku": "a"}]}), record("bad", "1", {"v": 2, "items": items})
    )
    assert error in sink.error_of("bad")
    assert sink.rows("SELECT version, sku FROM view JOIN lines ON id = order_id") == [(1, "a")]


def test_a_deleting_type_obeys_the_version_and_takes_the_children_along(db, new_sink):
    db.execute(TABLES)
    sink = new_sink(upsert=ORDERS)
    sink.take(record("e1", "1", {"v": 5, "items": [{"sku": "a"}]}))
    assert sink.take(record("e2", "1", {"v": 5}, eventType="Deleted")).stale == 1
    sink.take(record("no-version", "2", {}, eventType="Deleted"))
    assert "has no payload.v" in sink.error_of("no-version")
    assert sink.column("SELECT sku FROM lines") == ["a"]
    sink.take(record("e3", "1", {"v": 6}, eventType="Deleted"))
    assert sink.rows("TABLE view") == sink.rows("TABLE lines") == []


def test_a_batch_ends_as_its_events_would_one_by_one(db, new_sink):
    db.execute(TABLES)
    sink, ids = new_sink(upsert=ORDERS), itertools.count()
    kinds = st.sampled_from(["Changed", "Changed", "Deleted", "tombstone"])
    arrays = st.none() | st.lists(st.sampled_from("ab"), max_size=2)

    @settings(derandomize=True, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck))
    @given(st.lists(st.tuples(st.integers(1, 2), kinds, st.integers(1, 6), arrays), min_size=1, max_size=10))
    def check(events):
        sink.conn.execute("DELETE FROM lines; DELETE FROM view")
        model, records = {}, []
        for key, kind, version, skus in events:
            payload = {"v": version} | ({} if skus is None else {"items": [{"sku": sku} for sku in skus]})
            records.append(
                record(next(ids), str(key), None if kind == "tombstone" else payload, eventType=kind)
            )
            old_version, old_skus = model.get(key, (0, []))
            if kind == "tombstone" or (kind == "Deleted" and version > old_version):
                model.pop(key, None)
            elif version > old_version:
                model[key] = version, old_skus if skus is None else skus
        sink.take(*records)
        rows = sink.rows(
            "SELECT id, version, ARRAY(SELECT sku FROM lines WHERE order_id = id ORDER BY line) FROM view"
        )
        assert {key: (version, skus) for key, version, skus in rows} == model

    check()
    assert sink.entries() == []


def test_children_can_point_at_a_generated_column_and_have_typed_items(db, new_sink):
    db.execute("""
        DROP TABLE IF EXISTS lines;
        CREATE TABLE view (id text PRIMARY KEY, payload text, n integer GENERATED ALWAYS AS IDENTITY UNIQUE);
        CREATE TABLE lines (parent integer REFERENCES view (n) ON DELETE CASCADE, day date)
    """)
    child = {"table": "lines", "from": "payload.days", "parent": {"parent": "n"}, "columns": {"day": "item"}}
    sink = new_sink(format="connect", upsert=upsert() | {"children": child})
    days = {"field": "days", "type": "array", "items": {"type": "int32", "name": "io.debezium.time.Date"}}
    schema = {"type": "struct", "optional": False, "fields": [days]}
    sink.take(record("e", "A", {"schema": schema, "payload": {"days": [20454, None]}}))
    assert sink.rows("TABLE lines") == [(1, date(2026, 1, 1)), (1, None)]
    sink.take(record("gone", "A", None))
    assert sink.rows("TABLE lines") == []


@pytest.mark.parametrize(
    ("unit", "count", "kind", "stored"),
    [
        ("s", 1767225600.5, "timestamptz", datetime(2026, 1, 1, 0, 0, 0, 500000, UTC)),
        ("MS", "-1", "timestamp", datetime(1969, 12, 31, 23, 59, 59, 999000)),
        ("us", 253402300799999999, "timestamptz", datetime(9999, 12, 31, 23, 59, 59, 999999, UTC)),
        ("ms", 1767225600000, "date", date(2026, 1, 1)),
        ("ms", None, "timestamptz", None),
    ],
)
def test_an_epoch_becomes_a_time(db, new_sink, unit, count, kind, stored):
    db.execute(f"CREATE TABLE view (id text PRIMARY KEY, at {kind})")
    sink = new_sink(upsert=upsert(at={"from": "payload.at", "epoch": unit}))
    sink.conn.execute("SET TimeZone = 'America/Lima'")
    sink.take(record("e", "A", {"at": count}))
    assert sink.column("SELECT at FROM view") == [stored]


def test_constants_fill_columns_and_may_be_part_of_the_key(db, new_sink):
    db.execute(
        "CREATE TABLE view (shop text, id text, open boolean, tags text[], meta jsonb, PRIMARY KEY (shop, id))"
    )
    constants = {"shop": "it's 100%s {x}", "open": True, "tags": "{a,b}", "meta": '{"a": 1}'}
    columns = {name: {"value": value} for name, value in constants.items()} | {"id": "payload.id"}
    sink = new_sink(upsert={"table": "view", "key": ["shop", "id"], "columns": columns})
    sink.take(record("e1", "A", {"id": "A"}))
    assert sink.rows("TABLE view") == [("it's 100%s {x}", "A", True, ["a", "b"], {"a": 1})]
    sink.take(record("e2", "A", None))
    assert sink.rows("TABLE view") == []


@pytest.mark.parametrize("others", [{}, {"status": "payload.status"}])
def test_a_key_that_is_always_generated_takes_the_events_value(db, new_sink, others):
    db.execute("CREATE TABLE view (id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, status text)")
    sink = new_sink(upsert=upsert(**others))
    for status in ("new", "paid"):
        sink.take(record(status, "7", {"status": status}))
    assert (sink.entries(), sink.rows("TABLE view")) == ([], [(7, "paid" if others else None)])


@pytest.mark.parametrize(
    ("kind", "sent"),
    [
        ("text[][]", [["a", 'b"\\'], ["NULL", None]]),
        ("int[][]", [[1, 2], [3, 4]]),
        ("boolean[]", [[[True], [False]]]),
        ("jsonb[]", [{"a": [1]}, {"b": 2}]),
    ],
)
def test_arrays_are_stored_as_sent(db, new_sink, kind, sent):
    db.execute(f"CREATE TABLE view (id text PRIMARY KEY, x {kind})")
    sink = new_sink(upsert=upsert(x="payload.x"))
    sink.take(record("e", "A", {"x": sent}), record("later", "A", {}))
    assert sink.column("SELECT x FROM view") == [sent]


@pytest.mark.parametrize(
    ("change", "error"),
    [
        (
            {"columns": ORDERS["columns"] | {"status": {"from": "payload.at", "epoch": "s"}}},
            "`epoch` makes a time",
        ),
        ({"columns": ORDERS["columns"] | {"version": {"value": 1}}}, "with a constant"),
        ({"columns": ORDERS["columns"] | {"status": "item.sku"}}, "'item.sku' is not a source"),
        ({"children": [LINES | {"table": "absent"}]}, "children.0.table: there is no table"),
        ({"children": [LINES | {"parent": {"order_id": "version"}}]}, "not unique"),
        ({"children": [LINES | {"parent": {"id": "order_id"}}]}, "has no column 'id'"),
        ({"children": [LINES | {"columns": {"line": "index"}}]}, "'sku' is NOT NULL"),
        (
            {"children": [LINES | {"columns": LINES["columns"] | {"quantity": {"value": "x"}}}]},
            '"lines" cannot be written',
        ),
        ({"children": [LINES, LINES]}, "named twice"),
    ],
)
def test_settings_that_do_not_fit_are_refused_at_start(db, new_sink, change, error):
    db.execute(TABLES)
    with pytest.raises(ConfigError, match=error):
        new_sink(upsert=ORDERS | change)
