"""The signs by which a publisher of many outboxes knows which to poll."""

import contextlib

import pytest

from relay.config import Settings
from relay.outbox.store.activity import Activity
from relay.postgres.connection import connect
from relay.sandbox import Postgres
from tests.support.databases import Database


@pytest.fixture
def scene(database):
    settings = Settings.model_validate({"database": {"url": database.url}})
    database.execute("CREATE SEQUENCE one; CREATE SEQUENCE two")
    names = dict(database.execute("SELECT oid, relname FROM pg_class WHERE relname IN ('one', 'two')"))
    with contextlib.closing(connect(settings.database)) as conn:
        activity = Activity(conn, settings)

        def look():
            signs = activity.look(names, [])
            return {names[oid] for oid in signs.written}, {names[oid] for oid in signs.locked}, signs.released

        look()
        yield activity, look


def test_a_row_that_commits_long_after_its_id_was_drawn_is_noticed_then(scene, database):
    activity, look = scene
    slow = database.connect()
    slow.execute("SELECT nextval('one')")
    assert [look()[0] for _ in range(2)] == [{"one"}, set()]
    assert not any(activity.is_unchanged() for _ in range(3))
    slow.commit()
    assert [look()[0] for _ in range(2)] == [{"one"}, set()]


def test_a_two_phase_commit_is_noticed():
    with Postgres({"max_prepared_transactions": 1, "fsync": "off"}) as postgres:
        database = Database(postgres.superuser_url)
        database.execute(
            "CREATE SEQUENCE one; CREATE SCHEMA relay; CREATE TABLE relay.outboxes (outbox text, generation int)"
        )
        settings = Settings.model_validate({"database": {"url": database.url}})
        one = database.value("SELECT 'one'::regclass::oid")
        with (
            contextlib.closing(connect(settings.database)) as conn,
            database.connect(autocommit=True) as writer,
        ):
            activity = Activity(conn, settings)
            for statement in ("BEGIN; SELECT nextval('one')", "PREPARE TRANSACTION 'x'"):
                writer.execute(statement)
                activity.look([one], [])
            writer.execute("COMMIT PREPARED 'x'")
            assert activity.look([one], []).written == {one}


def test_another_publishers_look_is_no_sign(scene, database):
    _, look = scene
    other = database.connect()
    other.execute("SELECT pg_sequence_last_value('one')")
    assert look()[0] == set()
    other.commit()
    assert look()[0] == set()


def test_a_sequence_that_is_altered_or_dropped_hides_no_other(scene, database):
    _, look = scene
    migration = database.connect()
    migration.execute("DROP SEQUENCE one")
    database.execute("SELECT nextval('two')")
    assert [look()[:2] for _ in range(2)] == [(set(), {"one"}), ({"two"}, {"one"})]
    migration.commit()
    look()
    database.execute("SELECT nextval('two')")
    assert "two" in look()[0]


def test_a_release_is_a_sign(scene, database):
    _, look = scene
    database.execute("UPDATE relay.outboxes SET generation = generation + 2")
    assert [look()[2] for _ in range(2)] == [{"public.outbox"}, set()]
