from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from relay.errors import RelayError
from relay.ops.replay import Replay
from relay.outbox.store.history import Selection
from tests.support.states import answer, set_offset, take, write
from tests.support.topics import unique_name
from tests.support.waiting import wait_until

PENDING = "SELECT event_id FROM outbox WHERE published_at IS NULL ORDER BY id"


def replay(db, *others, execute=True, **selection):
    with closing(Replay(db, Selection(**selection))) as work:
        plan = work.plan([db, *others])
        if execute:
            assert work.execute(plan, None, lambda _rows: None) == plan.events
        return plan


def test_a_running_publisher_sends_a_replay_in_order_and_the_sink_drops_it(relay, database, topics, topic):
    sink = unique_name()
    database.execute(
        """INSERT INTO outbox (aggregate_type, aggregate_id, event_type, event_id, payload, topic)
           SELECT 'order', n %% 2, 'Made', n, '{}', %s FROM generate_series(1, 600) n""",
        [topic],
    )
    daemon = relay.start("run", database=database, settings={"sinks": {sink: {"topics": [topic]}}})
    daemon.wait_for(lambda: database.value("SELECT 600 = ALL (floors) FROM relay.outboxes"))

    preview = relay.run("replay", "--aggregate", "1", database=database).stdout
    assert "300 event(s) of public.outbox would be" in preview and "Sinks drop repeats" in preview
    assert (topics.count(topic), database.value("SELECT count(*) FROM relay.audit")) == (600, 0)

    done = relay.run(
        "replay", "--aggregate", "1", "--reason", "lost", "--execute", "--json", database=database
    )
    assert answer(done).items() >= {"replayed": 300, "topics": {topic: 300}}.items()
    write_later = "SELECT relay.emit('order', '1', 'Made', '{}', topic => %s, event_id => '601')"
    database.execute(write_later, [topic])
    daemon.wait_for(lambda: database.value("SELECT next_offset FROM relay.offsets") == 901)
    assert [int(record.header("id")) for record in topics.read(topic)[600:]] == list(range(1, 602, 2))
    assert database.value("SELECT count(*) FROM inbox_events") == 601
    audited = "SELECT action, reason, detail->>'events' FROM relay.audit"
    assert database.execute(audited) == [("replay", "lost", "300")]


def test_a_parked_event_does_not_overtake_the_replay_of_older_ones(relay, database, topics, topic, open_db):
    write(database, topic, "a1", "a2", published=True)
    write(database, topic, "a3")
    database.execute("UPDATE outbox SET headers = '[1]' WHERE event_id = 'a3'")
    relay.run("publish", "--drain", database=database, settings={"retry": {"attempts": 1}}, expect=3)

    replay(open_db(database), aggregate="a")
    database.execute("UPDATE outbox SET headers = NULL; UPDATE relay.outbox_holds SET retry_at = now()")
    relay.run("publish", "--drain", database=database)
    assert [record.header("id") for record in topics.read(topic)] == ["a1", "a2", "a3"]


def test_a_replay_waits_for_the_lane(database, topic, open_db):
    write(database, topic, "a1", published=True)
    db, publisher = open_db(database), database.connect()
    publisher.execute("SELECT FROM relay.lanes FOR UPDATE")
    waiting = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
    with ThreadPoolExecutor() as pool:
        running = pool.submit(replay, db, ids=["a1"])
        wait_until(lambda: database.value(waiting))
        assert database.column(PENDING) == []
        publisher.commit()
        running.result(60)
    assert database.column(PENDING) == ["a1"]


def test_conditions_narrow_each_other_and_bad_ones_change_nothing(database, topic, open_db):
    for event, age in (("a1", "5h"), ("a2", "3h"), ("b1", "3h"), ("a3", "1h")):
        write(database, topic, event, published=True, age=age)
    write(database, "other", "c1", published=True, age="3h")
    db, now = open_db(database), datetime.now(UTC)
    with pytest.raises(RelayError, match="chosen: nobody"):
        replay(db, ids=["a1", "nobody"])
    with pytest.raises(RelayError, match="relay offsets reset"):
        replay(open_db(database, outbox={"after_publish": "delete"}), aggregate="a")
    assert replay(db, aggregate="%s' OR true").events == 0

    replay(db, since=now - timedelta(hours=4), until=now - timedelta(hours=2), topics=[topic])
    assert database.column(PENDING) == ["a2", "b1"]


def test_it_warns_of_the_sinks_that_have_pruned_the_ids(new_database, topics, topic, open_db):
    source, target = new_database(), new_database()
    write(source, topic, "a1", "a2", "a3", published=True)
    for sink in ("forgetful", "faithful"):
        set_offset(target, topics, sink, topic, 3)
        take(target, sink, topic, "a3", 2)
    target.execute("UPDATE relay.offsets SET pruned_below = 2 WHERE sink = 'forgetful'")
    databases = open_db(source), open_db(target)
    [warning] = replay(*databases, execute=False, aggregate="a").warnings
    assert "forgetful" in warning and "none for 2 of these" in warning
    assert replay(*databases, execute=False, ids=["a3"]).warnings == []
