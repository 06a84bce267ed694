"""Retention behind a cursor deletes published rows, or drops whole partitions, and keeps every other row."""

import re

import pytest

from tests.outbox.cursor.scene import DRAW, INSERT_AT, OVERSIZED
from tests.outbox.rig import insert, insert_many
from tests.support.runner import ROOT

RECIPE = re.search(r"```sql\n(.*?)```", (ROOT / "docs/after-publish.md").read_text(), re.DOTALL)[1]
TABLE = RECIPE.partition(";")[0].replace("event_id uuid", "event_id text")
AGE = "UPDATE outbox SET created_at = now() - interval '2 days'"


def prune(scene, *options, expect=0):
    return scene.json("prune", "--outbox", "--older-than", "1d", *options, expect=expect)["pruned"][0]["rows"]


def partitions(database):
    return database.column("SELECT relid::text FROM pg_partition_tree('outbox') WHERE isleaf ORDER BY 1")


def test_only_published_and_discarded_rows_are_deleted(scene):
    database = scene.database
    insert_many(database, 10)
    drawn = database.value(DRAW)
    for id, size in (("a1", OVERSIZED), ("a2", 0), ("b1", OVERSIZED)):
        insert(database, id[0], id, size=size)
    scene.publish()
    scene.tidy()
    scene.run("parked", "discard", "b1", "--execute")
    database.execute(INSERT_AT, [drawn, "C", "late"])
    insert(database, "D", "new")
    assert prune(scene) == 0
    database.execute(AGE)
    assert prune(scene) == 11
    assert database.column("SELECT event_id FROM outbox ORDER BY id") == ["late", "a1", "a2", "new"]
    scene.tidy()
    assert database.value("SELECT count(*) FROM relay.held_rows") == 2


def test_the_manuals_recipe_works(new_scene, empty_database):
    database = empty_database
    database.execute(RECIPE + "SELECT setval('outbox_id_seq', 9999990)")
    scene = new_scene(database, retention="7d")
    insert_many(database, 20)
    database.execute("UPDATE outbox SET created_at = now() - interval '8 days'")
    assert len(scene.publish()) == 20
    scene.start().wait_for(lambda: partitions(database) == ["outbox_1"])


@pytest.fixture
def by_tens(new_scene, empty_database):
    empty_database.execute(TABLE)
    for n in range(7):
        empty_database.execute(
            f"CREATE TABLE outbox_{n} PARTITION OF outbox FOR VALUES FROM ({n}0) TO ({n + 1}0)"
        )
    return new_scene(empty_database)


def test_a_partition_goes_only_if_its_range_has_ended_and_every_row_is_published_and_old(by_tens):
    scene, database = by_tens, by_tens.database
    insert_many(database, 12)
    insert(database, "A", "parked", size=OVERSIZED)  # in partition 1
    insert_many(database, 10)
    drawn = database.value(DRAW)  # in partition 2
    insert_many(database, 30)
    scene.publish()
    scene.tidy()
    database.execute(INSERT_AT, [drawn, "C", "late"])
    database.execute(f"{AGE} WHERE id <> 35")

    assert (prune(scene, "--dry-run"), len(partitions(database))) == (19, 7)
    assert prune(scene) == 19
    assert partitions(database) == [f"outbox_{n}" for n in (1, 2, 3, 5, 6)]
    assert database.value("SELECT count(*) FROM outbox") == 54 - 19


def test_a_partition_with_an_open_transactions_row_is_not_dropped(by_tens):
    scene, database, late = by_tens, by_tens.database, by_tens.database.connect()
    insert_many(database, 3)
    insert(late, "A", "late")
    insert_many(database, 10)
    database.execute(AGE)
    scene.publish()
    assert prune(scene, expect=3) == 0
    late.commit()
    database.execute(AGE)
    assert prune(scene) == 0
    assert "late" in scene.publish()
    assert prune(scene) == 9


def test_partitions_by_time_go_once_their_time_is_past(new_scene, empty_database):
    database = empty_database
    database.execute(
        TABLE.replace("KEY (id)", "KEY (id, created_at)").replace("RANGE (id)", "RANGE (created_at)")
    )
    for name, start, end in (("empty", 9, 6), ("old", 6, 3), ("current", 3, -3), ("future", -3, -6)):
        bounds = f"FROM (now() - interval '{start} days') TO (now() - interval '{end} days')"
        database.execute(f"CREATE TABLE outbox_{name} PARTITION OF outbox FOR VALUES {bounds}")
    scene = new_scene(database)
    insert_many(database, 10)
    database.execute(f"{AGE}; {AGE} * 2 WHERE id <= 4")
    assert (prune(scene), partitions(database)) == (0, ["outbox_current", "outbox_future", "outbox_old"])
    assert len(scene.publish()) == 10
    assert (prune(scene), partitions(database)) == (4, ["outbox_current", "outbox_future"])
