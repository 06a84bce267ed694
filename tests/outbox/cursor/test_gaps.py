"""Ids that have no row yet, or never get one: no row is lost or overtaken, and polls stay cheap."""

import contextlib
import subprocess

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from relay.outbox.store import horizon
from relay.outbox.store.cursor import _multirange, id_ranges
from relay.sandbox import Postgres
from relay.sandbox.postgres import find_binaries
from tests.outbox.cursor.scene import DRAW, INSERT_AT
from tests.outbox.rig import assert_in_outbox_order, insert, insert_many
from tests.support.databases import Database

BURN_BETWEEN_ROWS = """
INSERT INTO outbox (aggregate_type, aggregate_id, event_type, payload)
SELECT 'order', 'filler', 'Changed', to_jsonb(nextval('outbox_id_seq')) FROM generate_series(1, %s)"""


@settings(
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(steps=st.lists(st.tuples(st.booleans(), st.lists(st.integers(-5, 40))), max_size=6))
def test_the_set_arithmetic_agrees_with_a_plain_set(shared_connection, steps):
    model, ranges = set(range(-5, 41)), "{[-5,40]}"
    for adds, chosen in steps:
        model = model | set(chosen) if adds else model - set(chosen)
        query = f"SELECT (%s::int8multirange {'+' if adds else '-'} %s::int8multirange)::text"
        [(ranges,)] = shared_connection.execute(query, [ranges, _multirange(id_ranges(sorted(chosen)))])
    members = "SELECT n FROM generate_series(-9, 49::bigint) n WHERE n <@ %s::int8multirange"
    assert {n for (n,) in shared_connection.execute(members, [ranges])} == model


@pytest.fixture
def shared_connection(empty_database):
    return empty_database.connect(autocommit=True)


def test_an_open_transactions_id_stays_in_the_cursor_and_delays_nobody(scene):
    insert(scene.database, "B", "b1")
    late = scene.database.connect()
    insert(late, "A", "a1")
    insert(scene.database, "B", "b2")
    assert scene.publish() == ["b1", "b2"]
    scene.tidy()
    assert scene.open_gaps() == [2]
    late.commit()
    insert(scene.database, "A", "a2")
    scene.publish()
    assert (scene.sent("A"), scene.open_gaps(), scene.repeats()) == (["a1", "a2"], [], [])


@pytest.mark.parametrize(
    "burning",
    [
        "BEGIN; {insert}; ROLLBACK",
        "BEGIN; SAVEPOINT s; {insert}; ROLLBACK TO s; COMMIT",
        "{insert} ON CONFLICT DO NOTHING",
    ],
)
def test_a_burned_id_is_retired(scene, burning):
    insert(scene.database, "A", "a1")
    event_id = "a1" if "CONFLICT" in burning else "never"
    statement = f"""INSERT INTO outbox (aggregate_type, aggregate_id, event_type, event_id)
                    VALUES ('order', 'A', 'Changed', '{event_id}')"""
    scene.database.execute(burning.format(insert=statement))
    insert(scene.database, "A", "a2")
    assert (scene.publish(), scene.open_gaps()) == (["a1", "a2"], [2])
    scene.tidy()
    assert scene.open_gaps() == []


def test_a_transaction_that_rolled_back_to_a_savepoint_may_still_use_the_id(scene):
    insert(scene.database, "B", "b1")
    writer = scene.database.connect()
    writer.execute("SAVEPOINT s")
    [(drawn,)] = writer.execute(DRAW)
    writer.execute("ROLLBACK TO s")
    insert(scene.database, "B", "b2")
    scene.publish()
    scene.tidy()
    writer.execute(INSERT_AT, [drawn, "A", "a1"])
    writer.commit()
    insert(scene.database, "A", "a2")
    scene.publish()
    assert scene.sent("A") == ["a1", "a2"]


def test_a_gap_is_not_retired_before_its_time(scene, monkeypatch):
    monkeypatch.setattr(horizon, "TRAIL", 3600)
    scene.database.execute(BURN_BETWEEN_ROWS, [3])
    scene.publish()
    scene.tidy()
    assert scene.open_gaps() == [3, 5]


def pass_a_long_writer(scene, writer):
    """The writer has the second id, and 100 others are burned while it stays open."""
    insert(scene.database, "B", "b1")
    insert(writer, "A", "a1")
    scene.database.execute(BURN_BETWEEN_ROWS, [100])
    scene.publish()
    scene.tidy()
    assert scene.open_gaps() == []


@pytest.mark.parametrize("ending", ["commit", "rollback"])
def test_gaps_are_set_aside_for_a_long_writer_and_its_row_still_comes_first(scene, ending):
    writer = scene.database.connect()
    pass_a_long_writer(scene, writer)
    assert not scene.rig.step()
    getattr(writer, ending)()
    insert(scene.database, "A", "a2")
    scene.publish()
    assert scene.sent("A") == ["a1", "a2"][ending == "rollback" :]
    assert scene.database.value("SELECT count(*) FROM relay.cursor_gaps WHERE retired_at IS NULL") == 0
    scene.tidy()
    assert (scene.open_gaps(), scene.repeats()) == ([], [])


def test_gaps_stay_aside_until_the_last_of_their_writers_has_ended(scene):
    first, second = scene.database.connect(), scene.database.connect()
    insert(second, "C", "c1")
    pass_a_long_writer(scene, first)
    for writer, key in ((first, "A"), (second, "C")):
        writer.commit()
        insert(scene.database, key, f"{key.lower()}2")
        scene.publish()
    assert (scene.sent("A"), scene.sent("C")) == (["a1", "a2"], ["c1", "c2"])


def test_gaps_stay_open_for_a_writer_that_has_only_drawn_an_id(scene):
    """It has no transaction id yet, so no snapshot would show its end."""
    insert(scene.database, "B", "b1")
    writer = scene.database.connect()
    [(drawn,)] = writer.execute(DRAW)
    scene.database.execute(BURN_BETWEEN_ROWS, [100])
    scene.publish()
    scene.tidy()
    assert drawn in scene.open_gaps()


@pytest.mark.parametrize("age", ["0 s", "1 min", "23 h", "25 h"])
def test_a_row_whose_id_was_drawn_long_before_is_late_and_not_lost(scene, age):
    drawn = scene.database.value(DRAW)
    insert(scene.database, "B", "b1")
    scene.publish()
    scene.tidy()
    scene.database.execute("UPDATE relay.cursor_gaps SET retired_at = retired_at - %s::interval", [age])
    scene.database.execute(INSERT_AT, [drawn, "A", "a1"])
    assert scene.publish() == ["b1"]
    scene.tidy()
    assert sorted(scene.publish()) == ["a1", "b1"]
    scene.tidy()
    scene.publish()
    assert scene.repeats() == []


def test_a_drain_waits_for_a_late_row(scene):
    drawn = scene.database.value(DRAW)
    insert(scene.database, "B", "b1")
    scene.publish()
    scene.tidy()
    scene.database.execute(INSERT_AT, [drawn, "A", "a1"])
    assert scene.run("publish", "--drain").logs("late_rows")
    assert scene.sent("A") == ["a1"]


def test_retired_gaps_are_forgotten_after_a_day(scene):
    scene.database.execute(BURN_BETWEEN_ROWS, [200])
    scene.publish()
    scene.tidy()
    kept = "SELECT count(*) FROM relay.cursor_gaps"
    for age, left in (("23 h", 4), ("25 h", 0)):
        scene.database.execute("UPDATE relay.cursor_gaps SET retired_at = now() - %s::interval", [age])
        scene.tidy()
        assert scene.database.value(kept) == left


def test_a_batch_that_was_read_ahead_shows_a_late_row_before_the_one_that_follows_it(new_scene, database):
    scene, late = new_scene(database, batch_size=10), database.connect()
    insert(late, "A", "a1")
    insert_many(database, 45)
    scene.rig.step()
    scene.rig.step()
    late.commit()
    insert(database, "A", "a2")
    assert len(scene.publish()) == 47
    assert (scene.sent("A"), scene.repeats()) == (["a1", "a2"], [])


def test_a_batch_that_was_read_ahead_is_dropped_if_another_publisher_came_between(
    new_scene, new_rig, database
):
    scene = new_scene(database, batch_size=10)
    other = new_rig(database, **scene.outbox)
    insert_many(database, 100, aggregates=3)
    while scene.rig.step() and other.step():
        pass
    assert (len(scene.sent()), scene.repeats()) == (100, [])
    assert_in_outbox_order(scene.topics.read(scene.topic))


def test_a_dump_and_restore_changes_nothing(scene, new_scene, empty_database):
    writer = scene.database.connect()
    pass_a_long_writer(scene, writer)
    writer.commit()
    insert(scene.database, "A", "a2")
    programs = find_binaries()
    dump = subprocess.run(
        [programs / "pg_dump", "--no-owner", scene.database.url], capture_output=True, check=True
    )
    restore = [programs / "psql", "-qX", "-v", "ON_ERROR_STOP=1", empty_database.url]
    subprocess.run(restore, input=dump.stdout, capture_output=True, check=True)
    restored = new_scene(empty_database)
    insert(empty_database, "A", "a3")
    assert len(restored.publish()) == 104
    assert (restored.sent("A"), restored.repeats()) == (["a1", "a2", "a3"], [])


def test_a_prepared_transaction_and_a_crash_lose_nothing(new_scene):
    with (
        Postgres({"max_prepared_transactions": 2}) as server,
        contextlib.closing(Database(server.superuser_url)) as database,
    ):
        scene, writer = new_scene(database), database.connect(autocommit=True)
        writer.execute("BEGIN")
        insert(writer, "A", "a1")
        writer.execute("PREPARE TRANSACTION 'slow'")
        database.execute(BURN_BETWEEN_ROWS, [100])
        scene.publish()
        scene.tidy()
        assert scene.open_gaps() == []
        before = database.value(DRAW)

        server.crash()
        server.start()
        scene.rig.close()
        assert database.value(DRAW) > before + 1, "The crash did not make the sequence jump"
        insert(database, "B", "b1")
        scene.publish()
        scene.tidy()
        database.execute("COMMIT PREPARED 'slow'")
        insert(database, "A", "a2")
        assert len(scene.publish()) == 103
        assert scene.sent("A") == ["a1", "a2"]
        scene.tidy()
        assert scene.open_gaps() == []
