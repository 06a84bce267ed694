"""The move: its order, its races with the application, events that fail, and what it reads."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from relay.config import Settings
from relay.maintenance import scheduled
from relay.maintenance.scheduled import Mover, ScheduledService
from tests.maintenance.scheduled.scene import (
    LOCK_WAITS,
    OUTBOXES,
    REFUSE_BAD,
    add_trigger,
    cancel,
    make_retries_due,
    mover_of,
    schedule,
    waiting,
    written,
)
from tests.support.adoption import migrate
from tests.support.waiting import wait_until

EMIT = "SELECT relay.emit('order', 'a', 'direct', '{}')"
MANY = """SELECT count(relay.emit_at(now() + %s::interval, 'order', %s || n %% %s, n::text, '{}'))
          FROM generate_series(1, %s) n"""


@pytest.fixture
def service(database):
    settings = Settings.model_validate({"database": {"url": database.url}})
    with contextlib.closing(ScheduledService(settings)) as service:
        yield service


def test_due_order_and_then_the_order_of_the_calls(database, app, mover):
    with app.transaction():
        for name, seconds in (
            ("replaced", -2),
            ("last", -1),
            ("second", -2),
            ("first", -3),
            ("replaced", -2),
        ):
            schedule(app, name, seconds)
    mover.move_all(OUTBOXES)
    assert written(database) == ["first", "second", "replaced", "last"]


def test_a_locked_aggregate_waits_alone_however_many_events_it_has(database, app, mover):
    app.execute(MANY.replace("%s || n %% %s", "'a'"), ["-1h", 200])
    schedule(app, "other", aggregate="b")
    with app.transaction():
        app.execute(EMIT)
        assert [move.error for move in mover.move_all(OUTBOXES)] == [None]
        assert written(database) == ["other"]
    mover.move_all(OUTBOXES)
    assert written(database) == ["direct", "other", *map(str, range(1, 201))]


def test_an_aggregate_whose_writers_never_pause_gets_its_turn(database, app, service):
    """A writer lets go only when another transaction waits for the lock, so it is never free."""
    done = threading.Event()

    def write(conn, watch):
        while not done.is_set():
            with conn.transaction():
                conn.execute(EMIT)
                wait_until(lambda: done.is_set() or watch.execute(LOCK_WAITS).fetchone()[0], interval=0.002)

    with ThreadPoolExecutor() as pool, app.transaction():
        app.execute("SELECT relay.emit('order', 'stuck', 'direct', '{}')")
        for _ in range(2):
            pool.submit(write, database.connect(autocommit=True), database.connect(autocommit=True))
        try:
            wait_until(lambda: written(database))
            for aggregate in ("stuck", "a"):
                schedule(database.connect(autocommit=True), aggregate, aggregate=aggregate)
            wait_until(lambda: service.step() >= 0 and waiting(database) == ["stuck"], timeout=30)
        finally:
            done.set()


@pytest.mark.parametrize("change", [cancel, lambda conn, key: schedule(conn, key, 3600)])
@pytest.mark.parametrize("commits", [True, False])
def test_an_event_that_is_being_changed_keeps_its_place(database, app, mover, change, commits):
    schedule(app, "first", -3)
    schedule(app, "second", -2)
    schedule(app, "other", aggregate="b")
    with app.transaction(force_rollback=not commits):
        assert change(app, "first")
        mover.move_all(OUTBOXES)
        assert written(database) == ["other"]
    mover.move_all(OUTBOXES)
    assert written(database) == ["other", *["first"] * (not commits), "second"]


@pytest.mark.parametrize("commits", [True, False])
def test_a_cancellation_waits_for_a_move_and_tells_the_truth(database, app, commits):
    schedule(app, "k")
    moving = database.connect()
    Mover(moving, "relay").move_all(OUTBOXES)
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(cancel, app, "k")
        wait_until(lambda: database.value(LOCK_WAITS))
        moving.commit() if commits else moving.rollback()
    assert (answer.result(), written(database), waiting(database)) == (not commits, ["k"] * commits, [])


def test_a_replacement_that_loses_to_the_move_is_a_second_event(database, app):
    schedule(app, "k")
    moving = database.connect()
    Mover(moving, "relay").move_all(OUTBOXES)
    with ThreadPoolExecutor() as pool:
        replaced = pool.submit(schedule, app, "again", schedule_key="k")
        wait_until(lambda: database.value(LOCK_WAITS))
        moving.commit()
    assert replaced.result()
    assert (written(database), waiting(database)) == (["k"], ["again"])


def test_a_cancellation_that_waits_for_a_replacement_cancels_the_new_event(database, app):
    schedule(app, "k", 60)
    replacing = database.connect()
    schedule(replacing, "new", 120, schedule_key="k")
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(cancel, app, "k")
        wait_until(lambda: database.value(LOCK_WAITS))
        replacing.commit()
    assert (answer.result(), waiting(database)) == (True, [])


def test_an_event_that_is_put_off_after_the_mover_read_it_stays(database, app, mover):
    add_trigger(database, "PERFORM relay.emit_at(now() + '1h', 'o', 'b', 'later', '{}', schedule_key => 'k')")
    schedule(app, "first", -2)
    schedule(app, "k", aggregate="b")
    mover.move_all(OUTBOXES)
    assert (written(database), waiting(database)) == (["first"], ["later"])


@pytest.mark.parametrize(
    "refusal",
    [
        REFUSE_BAD,
        """CREATE TABLE kinds (kind text PRIMARY KEY); INSERT INTO kinds VALUES ('same'), ('other');
           ALTER TABLE outbox ADD CONSTRAINT no_bad FOREIGN KEY (event_type) REFERENCES kinds INITIALLY DEFERRED""",
    ],
    ids=["check", "deferred"],
)
def test_refused_events_stop_no_other_and_are_tried_again(database, app, mover, refusal):
    database.execute(refusal)
    app.execute(MANY.replace("%s || n %% %s, n::text", "'a', 'bad'"), ["-1h", 70])
    schedule(app, "same")
    schedule(app, "other", aggregate="b")
    mover.move_all(OUTBOXES)
    assert written(database) == ["same", "other"]
    late = mover.overdue(OUTBOXES)["public.outbox"]
    assert (late.events, late.failed, "no_bad" in late.error) == (70, 70, True)

    database.execute("ALTER TABLE outbox DROP CONSTRAINT no_bad")
    make_retries_due(database)
    mover.move_all(OUTBOXES)
    assert (written(database)[2:], mover.overdue(OUTBOXES)) == (["bad"] * 70, {})


def test_an_insert_that_meets_a_lock_gives_way_and_keeps_its_place(database, app, mover):
    schedule(app, "first", -3, event_id="taken")
    schedule(app, "second", -2)
    schedule(app, "other", aggregate="b")
    with app.transaction(force_rollback=True):
        app.execute("SELECT relay.emit('order', 'c', 'direct', '{}', event_id => 'taken')")
        assert "lock timeout" in mover.move_all(OUTBOXES)[0].error
        assert written(database) == ["other"]
    make_retries_due(database)
    mover.move_all(OUTBOXES)
    assert written(database) == ["other", "first", "second"]


def test_a_missing_partition_is_no_fault_of_an_event(empty_database):
    database, app = empty_database, empty_database.connect(autocommit=True)
    database.execute("""
        CREATE TABLE outbox (id bigserial PRIMARY KEY, aggregate_type text, aggregate_id text, event_type text,
                             event_id text, payload jsonb, published_at timestamptz) PARTITION BY RANGE (id)""")
    migrate(database, "")
    schedule(app, "first", -2)
    mover_of(app).move_all(OUTBOXES)
    database.execute("UPDATE relay.scheduled_events SET retry_at = now() + '1h'")
    database.execute("CREATE TABLE outbox_0 PARTITION OF outbox DEFAULT")
    schedule(app, "second")
    assert mover_of(app).move_all(OUTBOXES) == []
    make_retries_due(database)
    mover_of(app).move_all(OUTBOXES)
    assert written(database) == ["first", "second"]


def test_a_retry_is_reached_however_many_events_wait_behind_it(database, app):
    """To look at each of them would take longer than the statement may."""
    database.execute("""
        DROP INDEX relay.scheduled_events_aggregate;
        INSERT INTO relay.scheduled_events (outbox, due, aggregate_type, aggregate_id, event_type, event_id)
        SELECT 'public.outbox', now() - interval '1h', 'o', 'a' || n % 20, n, n FROM generate_series(1, 8000) n;
        UPDATE relay.scheduled_events SET error = 'locked', attempts = 1, retry_at = now() WHERE id <= 20""")
    moves = mover_of(app, timeout=2).move_batch("public.outbox")
    assert moves and all(move.error is None for move in moves)


def test_a_drain_does_not_log_what_an_error_quotes(database, app, service, monkeypatch):
    monkeypatch.setattr(scheduled, "_DRAIN_PATIENCE", 0)
    add_trigger(database, "PERFORM NEW.event_type::int")
    schedule(app, "private")
    service.step()
    [note] = service.leftovers()
    assert note.endswith('integer: "..." (SQLSTATE 22P02)')


def test_an_insert_that_hangs_stops_no_other_aggregate(database, app):
    add_trigger(database, "IF NEW.event_type = 'hangs' THEN PERFORM pg_sleep(600); END IF")
    for seconds, name in enumerate(("before", "hangs", "after"), -5):
        schedule(app, name, seconds, aggregate=name)
    moves = mover_of(app, timeout=1.5).move_all(OUTBOXES)
    assert "statement timeout" in moves[1].error
    assert written(database) == ["before", "after"]


@pytest.mark.parametrize("analyzed", [False, True])
def test_what_is_read_does_not_grow_with_the_events_that_wait(database, app, analyzed):
    """The plans are made, and kept by the session, while the table is nearly empty."""
    database.execute("ALTER TABLE relay.scheduled_events SET (autovacuum_enabled = off)")
    database.execute("VACUUM ANALYZE relay.scheduled_events")
    counters = """SELECT sum(pg_stat_get_xact_tuples_returned(oid)), sum(pg_stat_get_xact_blocks_fetched(oid))
                  FROM pg_class WHERE relname ^@ 'scheduled_events'"""

    def work():
        with app.transaction():
            before = app.execute(counters).fetchone()
            for number in range(10):
                schedule(app, f"due {number}", aggregate=f"a{number}")
                schedule(app, "dropped", 60)
                schedule(app, "dropped", 90)
                assert cancel(app, "dropped")
            mover = Mover(app, "relay")
            assert len(mover.move_all(OUTBOXES)) == 10
            assert mover.overdue(OUTBOXES) == {}
            return [now - then for now, then in zip(app.execute(counters).fetchone(), before, strict=True)]

    work()
    database.execute("""
        INSERT INTO relay.scheduled_events (outbox, schedule_key, due, aggregate_id, event_id)
        SELECT 'public.outbox', n, now() + '1 day' + n * interval '1 s', 'a' || n % 10, n
        FROM generate_series(1, 20000) n""")
    if analyzed:
        database.execute("ANALYZE relay.scheduled_events")
    rows, pages = work()
    # Other sessions' snapshots decide how many dead rows are still read. One scan of the table would read 20,000.
    assert 10 <= rows < 5000
    assert pages < 3000
