"""`emit_at` and `cancel_scheduled`: their arguments, the tables that they serve, and who may call them."""

import json
from datetime import UTC, datetime, timedelta

import psycopg
import pytest

from relay.maintenance.scheduled import Mover
from tests.maintenance.scheduled.scene import OUTBOXES, cancel, mover_of, schedule, waiting, written
from tests.support.adoption import findings, migrate

SECOND = '[outbox]\ntable = "other"'


def test_an_event_arrives_whole_and_not_early(database, app, mover):
    app.execute("SELECT set_config('relay.trace', %s, false)", [json.dumps({"traceparent": "00-1"})])
    [(event_id,)] = app.execute(
        """SELECT relay.emit_at(now() + '1h', 'order', '4''2', 'Due', '{"n": 1.10}', '{"h": "%"}', 'reminders')"""
    )
    app.execute("SELECT relay.emit_at(now() + '2h', 'order', 'b', 'Gone', NULL, event_id => 'mine')")
    assert mover.move_all(OUTBOXES) == []
    assert 3500 < mover.next_due([*OUTBOXES, "public.none"]).pop("public.outbox") <= 3600

    assert len(mover.move_all(OUTBOXES, datetime.now(UTC) + timedelta(minutes=90))) == 1
    columns = "event_id, aggregate_type, aggregate_id, event_type, payload::text, headers, topic"
    headers = {"h": "%", "traceparent": "00-1"}
    assert database.execute(f"SELECT {columns} FROM outbox") == [
        (event_id, "order", "4'2", "Due", '{"n": 1.10}', headers, "reminders")
    ]
    mover.move_all(OUTBOXES, datetime.max.replace(tzinfo=UTC))
    assert database.value("SELECT payload IS NULL FROM outbox WHERE event_id = 'mine'")


def test_a_key_is_replaced_cancelled_and_free_again(database, app, mover):
    schedule(app, "first", schedule_key="k")
    schedule(app, "second", 3600, schedule_key="k")
    schedule(app, "keyless", 7200, schedule_key=None)
    schedule(app, "keyless", 7200, schedule_key=None)
    assert (mover.move_all(OUTBOXES), waiting(database)) == ([], ["second", "keyless", "keyless"])
    assert [cancel(app, "k"), cancel(app, "k"), cancel(app, "never")] == [True, False, False]
    schedule(app, "third", schedule_key="k")
    mover.move_all(OUTBOXES)
    assert (cancel(app, "k"), written(database)) == (False, ["third"])


def test_all_of_it_joins_the_callers_transaction(database, app):
    schedule(app, "kept")
    with app.transaction(force_rollback=True):
        schedule(app, "undone")
        assert cancel(app, "kept")
        assert [move.error for move in Mover(app, "relay").move_all(OUTBOXES)] == [None]
        assert app.execute("SELECT event_type FROM outbox").fetchall() == [("undone",)]
        assert app.execute("SHOW lock_timeout").fetchone() == ("0",)
    assert (waiting(database), written(database)) == (["kept"], [])


def test_bad_arguments_are_refused_by_name(database, app):
    for call, message in {
        "emit_at(NULL, 'o', 'a', 'T', '{}')": "due must be a time",
        "emit_at('infinity', 'o', 'a', 'T', '{}')": "due must be a time",
        "emit_at(now(), 'o', NULL, 'T', '{}')": "needs an aggregate_id",
        "emit_at(now(), 'o', 'a', 'T', '{}', '[]')": "headers must be a JSON object",
        "emit_at(now(), 'o', repeat('a', 1025), 'T', '{}')": "aggregate_id is longer",
        "emit_at(now(), 'o', 'a', 'T', '{}', schedule_key => '')": "schedule_key is empty",
        "emit_at(now(), 'o', 'a', 'T', '{}', schedule_key => repeat('k', 1025))": "schedule_key is longer",
        "cancel_scheduled(NULL)": "schedule_key is NULL",
    }.items():
        with pytest.raises(psycopg.errors.InvalidParameterValue, match=message):
            app.execute(f"SELECT relay.{call}")
    assert waiting(database) == []


@pytest.mark.parametrize("mode", ["mark", "delete", "leave"])
def test_an_adopted_table_with_bytes_and_its_own_ids(empty_database, mode):
    database, table = empty_database, '"a.b"."Out%box"'
    database.execute(
        f'CREATE SCHEMA "a.b"; CREATE TABLE {table} '
        "(n bigserial PRIMARY KEY, who uuid, body bytea, published_at timestamptz)"
    )
    settings = f"""
        database.schema = "my relay"
        [outbox]
        table = '{table}'
        topic = "t"
        after_publish = "{mode}"
        columns = {{id = "n", event_id = "n", aggregate_id = "who", payload = "body"}}"""
    migrate(database, settings)
    assert migrate(database, settings) == []
    call, who = """SELECT "my relay".emit_at(now(), 'o', {}, 'T', {})""", "gen_random_uuid()::text"
    assert database.value(call.format(who, r"'\x00ff'::bytea")) is None
    database.execute(call.format(who, "'[1]'"))
    with pytest.raises(psycopg.errors.InvalidTextRepresentation):
        database.execute(call.format("'no uuid'", "'[1]'"))
    with pytest.raises(psycopg.errors.InvalidParameterValue, match="no column for a topic"):
        database.execute(call.format(who, "'[1]', topic => 't'"))

    Mover(database.connect(autocommit=True), "my relay", timeout=20).move_all(["a.b.Out%box"])
    assert database.column(f"SELECT body FROM {table} ORDER BY n") == [b"\x00\xff", b"[1]"]


def test_an_application_needs_only_insert_and_reaches_only_its_outbox(database, app, mover, new_role):
    migrate(database, SECOND)
    app.execute("SELECT relay.emit_at_other(now(), 'o', 'a', 'theirs', '{}', schedule_key => 'k')")
    role, url = new_role(database)
    database.execute(f"GRANT USAGE ON SCHEMA relay TO {role}; GRANT INSERT ON outbox TO {role}")
    with psycopg.connect(url, autocommit=True) as conn:
        schedule(conn, "k")
        schedule(conn, "k")
        assert cancel(conn, "k")
        schedule(conn, "ours", schedule_key="k")
        assert conn.execute("SELECT outbox FROM relay.own_scheduled_events").fetchall() == [
            ("public.outbox",)
        ]
        for denied in (
            "SELECT relay.cancel_scheduled_other('k')",
            "SELECT relay.emit_at_other(now(), 'o', 'a', 'T', '{}')",
            "SELECT payload FROM relay.own_scheduled_events",
            "SELECT relay.move_scheduled_as_owner('public.outbox', 0)",
        ):
            with pytest.raises(psycopg.errors.InsufficientPrivilege):
                conn.execute(denied)
        mover.move_all(["public.other"])
        assert (database.column("SELECT event_type FROM other"), waiting(database)) == (["theirs"], ["ours"])

        database.execute("ALTER TABLE outbox ENABLE ROW LEVEL SECURITY")
        with pytest.raises(psycopg.errors.InsufficientPrivilege, match="row security"):
            cancel(conn, "k")
        database.execute(f"GRANT INSERT ON relay.scheduled_events TO {role}")
        assert cancel(conn, "k")


def test_a_publisher_needs_only_what_doctor_prints(database, app, brokers, new_role):
    role, url = new_role(database)

    def grant():
        fixes = [f.fix.text for f in findings(database, brokers, role=role) if f.check == "rights"]
        database.execute("".join(fixes), superuser=True)
        return "".join(fixes)

    schedule(app, "by the owner")
    assert 'INSERT ON "public"."outbox"' not in grant()
    with psycopg.connect(url, autocommit=True) as conn:
        mover_of(conn).move_all(OUTBOXES)
        assert written(database) == ["by the owner"]

        # A superuser's function does not run the triggers of another role's table.
        for function in ("owner_may_move", "move_scheduled_as_owner"):
            database.execute(f"ALTER FUNCTION relay.{function} OWNER TO CURRENT_USER", superuser=True)
        schedule(app, "by itself")
        [move] = mover_of(conn).move_all(OUTBOXES)
        assert "permission denied" in move.error
        assert 'INSERT ON "public"."outbox"' in grant()
        mover_of(conn).move_all(OUTBOXES, datetime.now(UTC) + timedelta(minutes=1))
        assert written(database) == ["by the owner", "by itself"]
