"""A floor spares polls the rows below it, and must never hide one that is ready."""

import contextlib
import subprocess

import psycopg
import pytest

from relay.outbox.batch import Stop
from relay.outbox.store import floors, horizon, open_store
from relay.outbox.store.horizon import BOTTOM
from relay.outbox.store.lanes import LaneStore
from relay.outbox.store.mapping import LANES
from relay.postgres.connection import Connection, connect
from relay.postgres.pipeline import Statement
from relay.sandbox.postgres import Postgres, find_binaries
from tests.outbox.rig import ids, insert, insert_many, pending
from tests.support.databases import Database
from tests.support.topics import unique_name


class Keeper:
    """Raises floors when the test says so. It sweeps only when asked, so a sweep cannot cover for a fault."""

    def __init__(self, rig):
        self.rig, self.conn = rig, connect(rig.settings.database)
        self.outbox = open_store(self.conn, rig.settings)
        self._floors = self.outbox.floors

    def raise_floors(self, *, sweep=False):
        self._floors.sweep.due = 0 if sweep else float("inf")
        self._floors.raise_floors()
        return self.floors()

    def floors(self):
        """Those that a poll would use."""
        return self.conn.execute(b"SELECT " + self.outbox.fragments["floors"].as_bytes()).fetchone()[0] or [
            BOTTOM
        ]

    def pass_events(self, count=300):
        insert_many(self.rig.database, count)
        self.rig.publish()
        return self.raise_floors()


@pytest.fixture
def new_keeper(monkeypatch):
    monkeypatch.setattr(horizon, "TRAIL", 0)
    monkeypatch.setattr(floors, "_LONGEST_SAMPLE_GAP", float("inf"))
    keepers = []
    yield lambda rig: keepers.append(Keeper(rig)) or keepers[-1]
    for keeper in keepers:
        keeper.conn.close()


@pytest.fixture
def keeper(new_keeper, rig):
    return new_keeper(rig)


def test_it_stays_below_an_open_transactions_id(keeper, rig, database):
    assert set(keeper.pass_events()) == {300}
    late = database.connect()
    insert(late, "A", "late")
    assert set(keeper.pass_events()) == {300}
    late.commit()
    assert min(keeper.raise_floors()) == 300
    rig.publish()
    assert pending(database) == []
    assert set(keeper.raise_floors()) == {601}


def test_it_stays_below_an_id_drawn_in_a_savepoint_that_was_rolled_back(keeper, rig, database):
    late = database.connect()
    late.execute("SAVEPOINT drawing")
    [(drawn,)] = late.execute("SELECT nextval('outbox_id_seq')")
    late.execute("ROLLBACK TO drawing")
    assert max(keeper.pass_events()) < drawn


def test_it_stays_below_a_prepared_transactions_id(relay, new_rig, new_keeper, topic):
    with Postgres({"max_prepared_transactions": 1, "fsync": "off"}) as postgres:
        database = Database(postgres.superuser_url)
        relay.run("migrate", database=database)
        keeper, late = new_keeper(new_rig(database, topic=topic)), database.connect(autocommit=True)
        late.execute("BEGIN")
        insert(late, "A", "late")
        keeper.pass_events()
        late.execute("PREPARE TRANSACTION 'late'")
        assert keeper.raise_floors() == [BOTTOM]
        late.execute("COMMIT PREPARED 'late'")
        keeper.rig.publish()
        assert set(keeper.raise_floors()) == {301}


def test_it_rises_although_some_writer_is_always_open(keeper, database):
    first, second = database.connect(), database.connect()
    insert(first, "A", "a1")
    keeper.pass_events()
    insert(second, "B", "b1")
    first.commit()
    assert set(keeper.pass_events()) == {301}


def test_it_trails_an_id_that_was_drawn_in_an_earlier_transaction(keeper, rig, database, monkeypatch):
    monkeypatch.setattr(horizon, "TRAIL", 3600)
    drawn = database.value("SELECT nextval('outbox_id_seq')")
    keeper.pass_events()
    database.execute("INSERT INTO outbox VALUES (%s, 'order', 'A', 'Changed', 'late')", [drawn])
    rig.publish()
    assert pending(database) == []


@pytest.mark.parametrize(
    "rewind",
    [
        "SELECT setval('outbox_id_seq', 10)",
        "SELECT setval('outbox_id_seq', 1, false)",
        "ALTER SEQUENCE outbox_id_seq RESTART",
        "TRUNCATE outbox RESTART IDENTITY",
    ],
)
def test_a_sequence_that_goes_back_voids_it(keeper, rig, database, rewind):
    assert set(keeper.pass_events()) == {300}
    database.execute(f"DELETE FROM outbox; {rewind}")
    insert(database, "A", "a1")
    rig.publish()
    assert pending(database) == []
    keeper.raise_floors()
    insert_many(database, 600)  # past the old floors again
    rig.publish()
    assert pending(database) == []


@pytest.mark.parametrize("change", ["CACHE 20", "INCREMENT 2"])
def test_there_is_none_unless_the_sequence_is_uncached_and_steps_by_one(keeper, rig, database, change):
    keeper.pass_events()
    database.execute(f"ALTER SEQUENCE outbox_id_seq {change}")
    idle = database.connect(autocommit=True)
    insert(idle, "A", "a1")
    assert keeper.pass_events() == [BOTTOM]
    insert(idle, "A", "a2")  # with a cache, far below the newest id
    rig.publish()
    assert pending(database) == []
    assert not open_store(keeper.conn, rig.settings).has_floor


def test_a_sweep_finds_rows_reset_by_hand_and_the_setting_needs_none(keeper, rig, new_rig, database, topic):
    reset = "UPDATE outbox SET published_at = NULL WHERE id IN (5, 6)"
    keeper.pass_events()
    database.execute(reset)
    rig.publish()
    assert len(pending(database)) == 2
    new_rig(database, topic=topic, floor=False).publish()
    assert pending(database) == []

    database.execute(reset)
    assert min(keeper.raise_floors(sweep=True)) == 4
    rig.publish()
    assert pending(database) == []


@pytest.fixture
def climbing(keeper, rig, database, monkeypatch):
    """One aggregate's 2,060 rows wait for a missing topic, and the keeper passes 300 of them at a time."""
    monkeypatch.setattr(floors, "_STEP_ROWS", 300)
    monkeypatch.setattr(floors, "_LONGEST_CLIMB", 0)
    monkeypatch.setattr(floors, "_LONGEST_SWEEP_TURN", 0)
    insert_many(database, 2060, aggregates=1)
    keeper.outbox.start_publishing(rig.health)
    with keeper.conn.atomic(None):
        batch = keeper.outbox.claim(LANES, Statement(b"SELECT"))
        keeper.outbox.holds.open([(batch.rows[0], Stop("waiting", "no such topic"))], {})
    return keeper


def test_it_climbs_over_held_rows_in_steps(climbing):
    assert [min(climbing.raise_floors()) for _ in range(7)] == [299, 598, 897, 1196, 1495, 1794, 2060]


def test_a_sweep_goes_on_where_it_stopped_and_keeps_the_floor_meanwhile(climbing, database):
    for _ in range(7):
        climbing.raise_floors()
    [lane] = database.column("SELECT lane FROM relay.outbox_holds")
    [[other]] = climbing.conn.execute(
        b"SELECT aggregate_id FROM (SELECT n::text AS aggregate_id FROM generate_series(1, 999) n) o WHERE "
        + climbing.outbox.fragments["lane"].as_bytes()
        + b" = %d LIMIT 1" % (lane % LANES)
    )
    database.execute("UPDATE outbox SET aggregate_id = %s WHERE id = 1000", [other])
    assert [min(climbing.raise_floors(sweep=True)) for _ in range(4)] == [2060, 2060, 2060, 999]


def test_a_long_sweep_of_one_lane_does_not_hold_up_the_others(climbing, database, monkeypatch):
    [lane] = database.column("SELECT lane FROM relay.outbox_holds")
    for _ in range(7):
        climbing.raise_floors()
    climbing.raise_floors(sweep=True)
    database.execute("UPDATE outbox SET aggregate_id = 'in another lane' WHERE id = 5")
    monkeypatch.setattr(floors, "_LONGEST_SWEEP_INTERVAL", 0)
    found = [climbing.raise_floors(sweep=True) for _ in range(2)][-1]
    assert (min(found), found[lane % LANES]) == (4, 2060)


def test_a_sweep_that_loses_a_race_finds_the_row_again(climbing, database, monkeypatch):
    for _ in range(7):
        climbing.raise_floors()
    database.execute("UPDATE outbox SET aggregate_id = 'in another lane' WHERE id = 5")
    run = Connection.run

    def lose_the_race(conn, query, **parameters):
        if "floors" in parameters:
            monkeypatch.setattr(Connection, "run", run)
            database.execute("UPDATE relay.outboxes SET generation = generation + 2")
        return run(conn, query, **parameters)

    monkeypatch.setattr(Connection, "run", lose_the_race)
    assert [min(climbing.raise_floors(sweep=True)) for _ in range(2)] == [2060, 4]


def test_a_sweep_that_is_under_way_does_not_pass_rows_released_behind_it(climbing, topic):
    for _ in range(3):
        climbing.raise_floors(sweep=True)
    climbing.outbox.holds.release_destination((topic, -1), 10)
    assert min(climbing.raise_floors(sweep=True)) < 1


@pytest.mark.parametrize("release", ["retry", "discard", "deleted by hand", "topic created"])
def test_released_rows_below_it_leave_before_newer_ones(keeper, rig, relay, database, topics, release):
    topic = unique_name()
    if release != "topic created":
        topics.create(topic, config={"max.message.bytes": 20_000})
    insert(database, "A", "a1", size=10 if release == "topic created" else 60_000, topic=topic)
    insert(database, "A", "a2", topic=topic)
    assert set(keeper.pass_events()) == {302}
    insert(database, "A", "a3", topic=topic)

    if release == "topic created":
        topics.create(topic)
    elif release == "discard":
        settings = {"outbox": {"topic": rig.settings.outbox.topic}}
        relay.run("parked", "discard", "a1", "--execute", database=database, settings=settings)
    else:
        mend = "UPDATE outbox SET payload = '1'" if release == "retry" else "DELETE FROM outbox"
        database.execute(f"{mend} WHERE event_id = 'a1'; UPDATE relay.outbox_holds SET retry_at = now()")
    rig.run_until(lambda: "a3" not in pending(database))
    assert ids(topics.read(topic)) == ["a1"] * (release in ("retry", "topic created")) + ["a2", "a3"]


def test_floors_worked_out_before_a_release_are_not_stored_after_it(keeper, rig, database, monkeypatch):
    insert(database, "A", "a1", topic=unique_name())
    run = keeper.conn.run

    def release_in_between(query, **parameters):
        if query == keeper.outbox.floors.queries["store_floors"]:
            with connect(rig.settings.database) as other:
                holds = open_store(other, rig.settings).holds
                holds.release(database.column("SELECT hold FROM relay.outbox_holds"))
        return run(query, **parameters)

    monkeypatch.setattr(keeper.conn, "run", release_in_between)
    assert keeper.pass_events() == [BOTTOM]
    assert database.value("SELECT count(*) FROM relay.outbox_holds") == 0


def test_floors_do_not_survive_a_dump_and_restore(keeper, new_rig, database, empty_database, topic):
    keeper.pass_events()
    # As a dump that read the sequence and the floors at different moments might leave it.
    database.execute("UPDATE outbox SET published_at = NULL WHERE id = 5")
    programs = find_binaries()
    dump = subprocess.run([programs / "pg_dump", "--no-owner", database.url], capture_output=True, check=True)
    restore = [programs / "psql", "-qX", "-v", "ON_ERROR_STOP=1", empty_database.url]
    subprocess.run(restore, input=dump.stdout, capture_output=True, check=True)
    assert empty_database.value("SELECT floors[1] FROM relay.outboxes") == 300
    insert_many(empty_database, 10)
    new_rig(empty_database, topic=topic).publish()
    assert pending(empty_database) == []


@pytest.fixture(params=["mark", "delete"])
def backlog(request, new_rig, new_keeper, database, topic):
    """A keeper that has stored floors of 300, with a worker whose batches are small."""
    keeper = new_keeper(new_rig(database, topic=topic, batch_size=400, after_publish=request.param))
    assert set(keeper.pass_events()) == {300}
    insert(database, "A", "a1")
    keeper.rig.publish()
    keeper.rig.worker.recover()  # so that its next horizon is a new one
    return keeper


def during_each_batch(monkeypatch, work):
    """`work` gets the list of acknowledged rows, before they are settled."""
    settle = LaneStore.settle

    def work_and_settle(store, batch):
        batch.acknowledged = list(batch.acknowledged)
        work(batch.acknowledged)
        settle(store, batch)

    monkeypatch.setattr(LaneStore, "settle", work_and_settle)


def test_a_worker_lifts_it_over_a_backlog_but_not_over_an_open_transaction(backlog, database):
    insert_many(database, 4000, aggregates=1)
    late = database.connect()
    insert(late, "many-0", "late")
    backlog.rig.step()
    backlog.rig.step()
    assert set(backlog.floors()) == {300}  # the writer was open at the worker's first look
    late.commit()
    backlog.rig.worker.recover()
    backlog.rig.step()
    oldest = database.value("SELECT min(id) FROM outbox WHERE published_at IS NULL")
    assert sorted(backlog.floors())[-2:] == [300, oldest - 2]

    insert(late, "many-0", "later")
    insert_many(database, 2000, aggregates=1)
    backlog.rig.publish()
    assert 4000 < max(backlog.floors()) <= 4302
    late.commit()
    backlog.rig.publish()
    assert pending(database) == []


@pytest.mark.parametrize("fate", ["changed meanwhile", "not acknowledged"])
def test_a_lift_stays_below_a_row_that_its_batch_left_pending(backlog, database, monkeypatch, fate):
    left = []

    def leave_one(rows):
        if len(left) < 4:
            left.append(rows[200].order)
            if fate == "not acknowledged":
                del rows[200]
            else:
                database.execute("UPDATE outbox SET payload = '2' WHERE id = %s", left[-1:])

    insert_many(database, 4000, aggregates=1)
    during_each_batch(monkeypatch, leave_one)
    backlog.rig.publish()
    assert len(left) == 4
    assert pending(database) == []
    assert max(backlog.floors()) > 3000


def test_a_lift_does_not_undo_a_release_since_its_read(backlog, database, monkeypatch):
    def release(_):
        with backlog.conn.atomic(backlog.outbox.begin):
            backlog.outbox.holds.announce_release(range(32))

    insert_many(database, 2000, aggregates=1)
    during_each_batch(monkeypatch, release)
    backlog.rig.publish()
    assert set(backlog.floors()) == {BOTTOM}


def test_a_lift_leaves_rows_that_share_the_last_order_value(backlog, database):
    database.execute("ALTER TABLE outbox DROP CONSTRAINT outbox_pkey")
    insert_many(database, 4000, aggregates=1)
    database.execute("UPDATE outbox SET id = id - id % 7 WHERE id > 400")
    backlog.rig.publish()
    assert pending(database) == []
    assert max(backlog.floors()) > 3000


@pytest.mark.parametrize("backlog", ["mark"], indirect=True)
@pytest.mark.parametrize("change", ["aggregate_id := 'busy-0'", "id := NEW.id + 1000000"])
def test_a_lift_goes_by_the_rows_as_they_were_read(backlog, database, change):
    """A mark may scrub a row's key, or number it anew."""
    database.execute(
        f"""CREATE FUNCTION rewrite() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN NEW.{change}; RETURN NEW; END $$;
            CREATE TRIGGER rewrite BEFORE UPDATE ON outbox FOR EACH ROW EXECUTE FUNCTION rewrite()"""
    )
    insert_many(database, 2000, aggregates=1, prefix="busy-")
    insert_many(database, 2000, aggregates=1)
    backlog.rig.publish()
    assert pending(database) == []
    assert max(backlog.floors()) > 3000


def test_a_lift_passes_heavy_rows_but_none_that_its_batch_had_no_room_for(backlog, database):
    insert_many(database, 400, aggregates=1)
    insert_many(database, 400, aggregates=1, size=40_000)
    backlog.rig.publish()
    assert pending(database) == []
    assert 800 < max(backlog.floors()) < 1000


def test_a_worker_forgets_the_horizon_of_an_earlier_backlog(backlog, database, monkeypatch):
    """In between, the sequence may go back and pass its old value again unseen."""
    insert_many(database, 2000, aggregates=1)
    backlog.rig.publish()
    database.execute("DELETE FROM outbox; SELECT setval('outbox_id_seq', 1)")
    late = database.connect()
    backlog.raise_floors()
    insert_many(database, 300, aggregates=1)
    backlog.rig.publish()
    assert set(backlog.raise_floors()) == {301}
    insert(late, "many-0", "late")
    insert_many(database, 3000, aggregates=1)
    monkeypatch.setattr(floors, "_LONGEST_SAMPLE_GAP", 0)
    monkeypatch.setattr(floors, "_SAMPLE_INTERVAL", 0)
    backlog.rig.publish()
    late.commit()
    backlog.rig.publish()
    assert pending(database) == []


def test_a_worker_stops_watching_the_sequence_when_its_backlog_ends(backlog, database, monkeypatch):
    insert_many(database, 800, aggregates=1)
    backlog.rig.publish()
    looks = []
    monkeypatch.setattr(floors.BacklogFloors, "before_claim", lambda *_: looks.append(1))
    backlog.rig.step()
    assert looks == []


def test_a_sweep_that_cannot_finish_leaves_the_keeper_its_other_work(rig, database, monkeypatch):
    monkeypatch.setattr(horizon, "TRAIL", 0)
    run = Connection.run

    def time_out_in_a_sweep(conn, query, **parameters):
        if parameters.get("swept"):
            run(conn, b"SET LOCAL statement_timeout = 1; SELECT pg_sleep(60)")
        return run(conn, query, **parameters)

    monkeypatch.setattr(Connection, "run", time_out_in_a_sweep)
    insert_many(database, 300)
    rig.publish()
    with contextlib.closing(rig.upkeep) as keeper:
        with pytest.raises(psycopg.errors.QueryCanceled):
            keeper.step()
        keeper.recover()
        keeper.step()
    assert database.value("SELECT floors[1] FROM relay.outboxes") == 300
