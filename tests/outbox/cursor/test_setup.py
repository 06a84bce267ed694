"""Which tables can have a cursor, switching to and from it, a baseline, and a sequence that goes back."""

import pytest

from relay.errors import ConfigError
from tests.maintenance.test_unseen_rows import like_debezium
from tests.outbox.cursor.scene import OVERSIZED
from tests.outbox.rig import assert_in_outbox_order, holds, insert, insert_many

APPEND_ONLY = """
CREATE TABLE outbox (
  id {id}, aggregate_type text, aggregate_id text, event_type text, payload jsonb, topic text,
  event_id text DEFAULT gen_random_uuid(), created_at timestamptz DEFAULT now())"""
PLAIN = APPEND_ONLY.format(id="bigserial PRIMARY KEY")
INDEXES = "SELECT count(*) FROM pg_index WHERE indrelid = 'outbox'::regclass"


@pytest.mark.parametrize("id", ["serial PRIMARY KEY", "bigint GENERATED ALWAYS AS IDENTITY UNIQUE"])
def test_a_table_without_a_marker_is_published_by_a_role_that_can_only_read_it(
    new_scene, relay, empty_database, new_role, id
):
    database = empty_database
    database.execute(APPEND_ONLY.format(id=id))
    insert_many(database, 20, aggregates=3)
    scene, (role, url) = new_scene(database), new_role(database)
    assert database.value(INDEXES) == 1
    findings = scene.json("doctor", "--role", role, expect=3)["findings"]
    [grants] = [finding["fix"] for finding in findings if finding["check"] == "rights"]
    on_the_outbox = [line for line in grants.splitlines() if '"public"."outbox' in line]
    assert [line.split(" ON ")[0] for line in on_the_outbox] == ["GRANT SELECT"] * 2
    database.execute("\n".join(line for line in grants.splitlines() if "SEQUENCE" not in line))

    insert(database, "A", "a1", size=OVERSIZED)
    versions = database.column("SELECT xmin::text || xmax FROM outbox ORDER BY id")
    relay.run("publish", "--drain", database=url, settings={"outbox": scene.outbox}, expect=3)
    assert (len(scene.sent()), holds(database)) == (20, {"a1": "parked"})
    assert database.column("SELECT xmin::text || xmax FROM outbox ORDER BY id") == versions


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (PLAIN + "; ALTER SEQUENCE outbox_id_seq CACHE 20", "CACHE 20"),
        (PLAIN + "; ALTER SEQUENCE outbox_id_seq INCREMENT 50", "INCREMENT 50"),
        (APPEND_ONLY.format(id="bigserial"), "no index"),
        (
            APPEND_ONLY.format(id="bigserial UNIQUE") + "; ALTER TABLE outbox ALTER id DROP NOT NULL",
            "allows NULL",
        ),
        (APPEND_ONLY.format(id="bigint PRIMARY KEY"), "does not get its values from a sequence"),
    ],
)
def test_a_table_that_could_lose_a_row_is_refused_and_the_fix_works(new_scene, empty_database, table, cause):
    empty_database.execute(table)
    with pytest.raises(ConfigError, match=cause) as raised:
        new_scene(empty_database)
    assert empty_database.value("SELECT to_regnamespace('relay')") is None
    if raised.value.sql:
        empty_database.execute(raised.value.sql)
        insert(empty_database, "A", "a1")
        assert new_scene(empty_database).publish() == ["a1"]


def test_the_printed_migration_sets_up_an_empty_database(relay, empty_database, topics, topic):
    settings = {"outbox": {"after_publish": "leave", "topic": topic}}
    empty_database.execute(relay.run("migrate", "--sql", settings=settings).stdout)
    insert(empty_database, "A", "a1")
    relay.run("publish", "--drain", database=empty_database, settings=settings)
    assert topics.count(topic) == 1


@pytest.mark.parametrize(("mode", "has_marker"), [("mark", True), ("delete", True), ("delete", False)])
def test_switching_there_and_back_with_a_backlog_and_holds_loses_and_repeats_nothing(
    new_scene, new_database, mode, has_marker
):
    database = new_database(migrated=has_marker)
    if not has_marker:
        database.execute(PLAIN)
    scene, open_writer, written = new_scene(database, after_publish=mode), database.connect(), 0
    for round, next_mode in enumerate(["leave", mode, "leave"]):
        insert(database, f"bad-{round}", f"bad-{round}", size=OVERSIZED)
        insert_many(database, 30, prefix="bad-", aggregates=round + 1)
        insert_many(database, 30, aggregates=5)
        scene.publish()
        insert_many(database, 30, prefix="bad-", aggregates=round + 1)
        insert_many(database, 30, aggregates=5)
        if next_mode == "leave":  # the other way builds an index, which waits for open transactions
            insert(open_writer, "late", f"late-{round}")
        written += 121 + (next_mode == "leave")
        scene.switch(next_mode)
        assert scene.switch(next_mode) == []
        open_writer.commit()
        scene.publish()
        assert holds(database) == {f"bad-{number}": "parked" for number in range(round + 1)}
        assert scene.sent("bad-0") == []

    database.execute("UPDATE outbox SET payload = '1' WHERE event_id LIKE 'bad-%'")
    scene.run("parked", "retry", "--all")
    scene.rig.run_until(lambda: not holds(database))
    assert (len(scene.publish()), scene.repeats()) == (written, [])
    assert_in_outbox_order(scene.topics.read(scene.topic))


def test_a_discard_and_a_replay_outlast_a_switch(new_scene, database):
    scene = new_scene(database, after_publish="mark")
    insert(database, "A", "a1")
    scene.publish()
    scene.switch("leave")
    insert(database, "B", "b1", size=OVERSIZED)
    scene.publish()
    scene.run("parked", "discard", "b1", "--execute")
    scene.run("replay", "a1", "--execute")
    scene.switch("mark")
    assert (scene.publish(), scene.repeats(), holds(database)) == (["a1"], ["a1"], {})


@pytest.mark.parametrize(("old", "new"), [("mark", "leave"), ("leave", "mark")])
def test_a_publisher_in_the_wrong_mode_exits_78(new_scene, relay, database, old, new):
    scene = new_scene(database, after_publish=old)
    settings, running = {"outbox": scene.outbox}, scene.start()
    running.wait_for_log("publishing")
    scene.switch(new)
    insert(database, "A", "a1")
    assert running.wait(60) == 78
    assert (
        "outbox.after_publish" in relay.run("publish", database=database, settings=settings, expect=78).stderr
    )
    assert scene.sent() == []


def test_migrate_with_default_settings_does_not_end_the_cursor(scene, relay):
    assert 'Set it to "leave"' in relay.run("migrate", database=scene.database, expect=78).stderr
    assert scene.database.value("SELECT count(*) FROM relay.cursors") == 1


def test_a_switch_that_also_changes_the_marker_is_refused(new_scene, database):
    with pytest.raises(ConfigError, match="another marker"):
        new_scene(database, columns={"published_at": ""})


def test_a_baseline_passes_history_but_not_an_open_transaction(scene):
    insert_many(scene.database, 5)
    late = scene.database.connect()
    insert(late, "A", "late")
    insert_many(scene.database, 5)
    insert(scene.database, "B", "new")
    done = scene.json("baseline", "--up-to", 11, "--execute")
    assert (done["rows"], done["left"], done["action"]) == (10, 1, "leave")
    late.commit()
    assert sorted(scene.publish()) == ["late", "new"]
    scene.run("verify")


@pytest.mark.parametrize(
    ("going_back", "new_rows"),
    [
        ("TRUNCATE outbox RESTART IDENTITY", 3),
        ("TRUNCATE outbox RESTART IDENTITY", 30),
        ("DELETE FROM outbox; SELECT setval('outbox_id_seq', 1)", 3),
        ("DELETE FROM outbox; SELECT setval('outbox_id_seq', 1)", 30),
        ("TRUNCATE outbox RESTART IDENTITY; {insert}; SELECT setval('outbox_id_seq', 50)", 3),
    ],
)
def test_a_sequence_that_goes_back_stops_publishing_until_a_restart(scene, going_back, new_rows):
    insert_many(scene.database, 10)
    scene.publish()
    one = "INSERT INTO outbox (aggregate_type, aggregate_id, event_type) VALUES ('order', 'many-0', 'T')"
    scene.database.execute(going_back.format(insert=one))
    insert_many(scene.database, new_rows, aggregates=1)
    assert len(scene.publish()) == 10
    scene.tidy()
    insert_many(scene.database, 20, aggregates=1)
    assert len(scene.publish()) == 10

    scene.run("baseline", "--restart", "--execute")
    scene.publish()
    assert scene.sent("many-0")[1:] == scene.database.column("SELECT event_id FROM outbox ORDER BY id")


def test_a_stopped_cursor_is_reported_everywhere_with_the_command_that_resumes(scene):
    insert_many(scene.database, 10)
    scene.publish()
    scene.database.execute("DELETE FROM outbox WHERE id < 10; SELECT setval('outbox_id_seq', 1)")
    insert(scene.database, "A", "a1")
    command, publisher = "baseline --restart --execute", scene.start()
    assert command in publisher.wait_for_log("sequence_went_back")["fix"]
    assert publisher.metric("relay_outbox_sequence_went_back") == 1
    assert command in scene.run("status", expect=3).stdout
    assert command in scene.run("doctor", expect=3).stdout
    assert command in scene.run("publish", "--drain", expect=3).stderr
    assert scene.json("prune", "--outbox", "--older-than", "1s")["pruned"][0]["rows"] == 0

    refusal = scene.run(*command.split(), expect=1).stderr
    scene.database.execute(refusal[refusal.index("SELECT") :])
    scene.run(*command.split())
    publisher.wait_for(lambda: scene.sent("A") == ["a1"])


def test_a_truncate_that_keeps_the_sequence_changes_nothing(scene):
    insert_many(scene.database, 10)
    scene.publish()
    scene.database.execute("TRUNCATE outbox")
    insert(scene.database, "A", "a1")
    assert len(scene.publish()) == 11


def test_rows_that_are_deleted_as_they_are_written_are_noticed(scene):
    insert_many(scene.database, 100)
    scene.run("publish", "--drain")
    like_debezium(scene.database, 500)
    assert scene.json("status", expect=3)["outbox"]["foreign_deletes"] == 500


def test_the_backlog_is_estimated_from_a_sample(scene):
    scene.database.execute(
        """INSERT INTO outbox (aggregate_type, aggregate_id, event_type, payload)
           SELECT 'order', 'A', 'T', to_jsonb(nextval('outbox_id_seq')) FROM generate_series(1, 20000)"""
    )
    assert scene.rig.store.backlog().events == pytest.approx(20_000, rel=0.01)


def test_no_command_takes_new_rows_for_published_before_a_publisher_has_seen_the_sequence_go_back(scene):
    insert_many(scene.database, 3)
    scene.publish()
    scene.database.execute("TRUNCATE outbox RESTART IDENTITY")
    insert_many(scene.database, 2)
    scene.database.execute("UPDATE outbox SET created_at = now() - interval '2 days'")
    assert scene.json("prune", "--outbox", "--older-than", "1d")["pruned"][0]["rows"] == 0
    assert "baseline --restart" in scene.run("baseline", "--all", "--execute", expect=78).stderr
    with pytest.raises(ConfigError, match="baseline --restart"):
        scene.switch("mark")


def test_a_restart_is_noticed_although_the_event_ids_start_again_too(new_scene, database):
    scene = new_scene(database, columns={"event_id": "id"})
    insert_many(database, 3)
    scene.publish()
    database.execute("TRUNCATE outbox RESTART IDENTITY")
    insert_many(database, 5)
    assert (len(scene.publish()), scene.rig.store.sequence_went_back()) == (3, True)


def test_a_corrected_event_id_or_a_deleted_last_row_is_no_reason_to_stop(new_scene, database):
    scene = new_scene(database, after_publish="mark")
    insert_many(database, 2)
    scene.publish()
    scene.switch("leave")
    database.execute("DELETE FROM outbox WHERE id = 2")
    insert(database, "A", "x" * 2000)
    scene.publish()
    database.execute("UPDATE outbox SET event_id = 'short' WHERE aggregate_id = 'A'")
    insert(database, "B", "b1")
    assert "b1" in scene.publish()
