"""Rows that are alike in place and order value, changed in SQL, inserted in an outage, or not to be marked."""

import psycopg
import pytest

from relay.ops.migrate import carry_out
from relay.outbox import retrier
from tests.outbox.rig import holds, ids, insert, insert_many, pending
from tests.support.writers import COMMON_OUTBOX


@pytest.mark.parametrize("size", [0, 3000])
@pytest.mark.parametrize("after_publish", ["mark", "delete"])
def test_a_row_is_not_taken_for_its_twin_in_another_partition(
    new_rig, empty_database, topics, topic, after_publish, size
):
    database = empty_database
    database.execute(
        """CREATE TABLE outbox (
             id int DEFAULT 1, aggregate_type text, aggregate_id text, event_type text, event_id text,
             payload text, topic text, published_at timestamptz) PARTITION BY LIST (aggregate_id);
           CREATE TABLE a PARTITION OF outbox FOR VALUES IN ('A');
           CREATE TABLE b PARTITION OF outbox FOR VALUES IN ('B')"""
    )
    rig = new_rig(database, topic=topic, after_publish=after_publish)
    list(carry_out(rig.settings))
    insert(database, "A", "a1", size=size, topic="not legal")
    insert(database, "B", "b1", size=size)
    rig.publish()
    assert (pending(database), holds(database), ids(topics.read(topic))) == (["a1"], {"a1": "parked"}, ["b1"])


def test_a_hold_does_not_outlive_a_row_that_was_changed_in_sql(rig, database, topic, monkeypatch):
    monkeypatch.setattr(retrier, "_ORPHAN_INTERVAL", 0)
    monkeypatch.setattr(retrier, "_ORPHAN_PAGE", 2)
    for name in ("mended", "deleted", "marked", "kept"):
        insert(database, name, name, topic="not legal")
    insert(database, "A", "", topic=topic)
    insert(database, "A", "held", topic=topic)
    rig.publish()
    assert list(holds(database).values()) == ["parked"] * 5

    database.execute("UPDATE outbox SET topic = NULL WHERE event_id = 'mended'")
    database.execute("DELETE FROM outbox WHERE event_id IN ('deleted', '')")
    database.execute("UPDATE outbox SET published_at = now() WHERE event_id = 'marked'")
    rig.run_until(lambda: (pending(database), holds(database)) == (["kept"], {"kept": "parked"}))
    assert database.value("SELECT attempts FROM relay.outbox_holds") == 1


def test_a_row_without_an_order_value_that_arrives_in_an_outage_stops_only_itself(
    new_rig, empty_database, topic
):
    database = empty_database
    database.execute(COMMON_OUTBOX.replace("PRIMARY KEY,", ", topic text,"))
    database.execute("ALTER TABLE outbox ALTER id DROP NOT NULL, ALTER event_id DROP NOT NULL")
    rig = new_rig(database, topic=topic)
    list(carry_out(rig.settings))
    rig.publish()
    rig.worker.recover()
    insert(database, "A", "unordered")
    database.execute("UPDATE outbox SET id = NULL")
    insert(database, "B", "b1")
    rig.publish()
    assert (pending(database), holds(database)) == (["unordered"], {"unordered": "parked"})

    insert_many(database, 600, aggregates=1)
    database.execute("UPDATE outbox SET aggregate_id = 'A' WHERE published_at IS NULL")
    assert rig.store.backlog().events == 600


@pytest.mark.parametrize("after_publish", ["mark", "delete"])
def test_a_row_that_a_constraint_will_not_let_go_stops_only_its_aggregate(
    new_rig, database, topic, after_publish
):
    rig = new_rig(database, topic=topic, after_publish=after_publish)
    list(carry_out(rig.settings))
    insert(database, "A", "a1")
    database.execute(
        """ALTER TABLE outbox ADD CONSTRAINT stays CHECK (event_id <> 'a1') NOT VALID;
           CREATE TABLE notes (id bigint REFERENCES outbox DEFERRABLE INITIALLY DEFERRED);
           INSERT INTO notes SELECT id FROM outbox"""
    )
    for _ in range(2):  # alone, it cannot be told from a table that refuses every row
        with pytest.raises(psycopg.IntegrityError):
            rig.step()
    assert holds(database) == {}
    insert_many(database, 50)
    rig.publish()
    insert(database, "A", "a2")
    rig.publish()
    assert (pending(database), holds(database)) == (["a1", "a2"], {"a1": "parked"})

    database.execute("UPDATE relay.outbox_holds SET retry_at = now()")
    rig.run_until(lambda: database.value("SELECT attempts FROM relay.outbox_holds") == 2)
    database.execute("ALTER TABLE outbox DROP CONSTRAINT stays; DROP TABLE notes")
    database.execute("UPDATE relay.outbox_holds SET retry_at = now()")
    rig.run_until(lambda: not (pending(database) or holds(database)))
