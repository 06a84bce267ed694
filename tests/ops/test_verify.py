import tracemalloc
from datetime import UTC, datetime, timedelta

from relay.ops.verify import Scope, Verifier
from tests.support.proxy import Proxy
from tests.support.states import answer, expire, record, set_offset, settings_file, take, write
from tests.support.topics import unique_name
from tests.support.writers import Writers


def verify(*databases, **scope):
    return Verifier(databases, databases[0].settings, Scope(**scope)).run()


def listed(report):
    return {(f.kind, f.where.split()[0]): [fault.event_id for fault in f.listed] for f in report.faults}


def test_each_planted_fault_is_found(relay, new_database, topics, topic):
    source, target, sink = new_database(), new_database(), unique_name()
    write(source, topic, "g1", "a1", "b1", "c1", "c2", "d1", "e1", "e2", "f1", published=True)
    write(source, topic, "h-pending")
    # a1 is lost, b1 is repeated, and c2 overtakes c1.
    log = ["g1", "b1", "b1", "c2", "c1", "d1", "e1", "e2", "g1", "f1"]
    topics.produce(topic, [record(event) for event in log])
    # The sink loses d1, swaps e1 and e2, has taken g1 again after pruning it, and has yet to read f1.
    for offset in (1, 3, 4, 7, 6, 8):
        take(target, sink, topic, log[offset], offset)
    set_offset(target, topics, sink, topic, 9)
    target.execute("UPDATE relay.offsets SET pruned_below = 1")
    other = settings_file(relay, "target.toml", target)

    report = answer(relay.run("verify", "--with", other, "--json", database=source, expect=3))
    found = {(f["kind"], f["where"]): [e["event_id"] for e in f["listed"]] for f in report["faults"]}
    in_sink = f"sink {sink} in {target.name}"
    assert found == {
        ("missing", "topic"): ["a1"],
        ("repeated", "topic"): ["g1", "b1"],
        ("out_of_order", "topic"): ["c1"],
        ("missing", in_sink): ["d1"],
        ("repeated", in_sink): ["g1"],
        ("out_of_order", in_sink): ["e1"],
    }
    assert (report["published"], report["pending"], report["in_topics"]) == (9, 1, 8)
    assert report["sinks"][0]["events"] == {"applied": 6, "missing": 1, "unread": 1}

    with Proxy(target.port) as dead:
        dead.cut()
        url = target.url_through(dead.port)
        text = relay.run("verify", "--with", url, "--limit", "1", database=source, expect=3).stdout
    assert "1 missing in topic" in text and "And 1 more" in text and f"Could not reach {target.name}" in text


def test_a_busy_system_with_crashes_gives_no_false_alarm(relay, new_database, topics, open_db):
    source, target, sink, topic = new_database(), new_database(), unique_name(), topics.create()
    settings = {"outbox": {"topic": topic}}
    publisher = relay.start("publish", database=source, settings=settings)
    reader = relay.start("sink", sink, "--topic", topic, database=target)
    databases = open_db(source, **settings), open_db(target)
    with Writers(source, threads=2, rate=300):
        reader.wait_for(lambda: target.value("SELECT count(*) FROM inbox_events"))
        reports = [verify(*databases) for _ in range(3)]
        reader.freeze()
        publisher.kill()
        publisher = relay.start("publish", database=source, settings=settings)
        behind = topics.count(topic)
        publisher.wait_for(lambda: topics.count(topic) > behind)
        reports.append(verify(*databases))
        reader.thaw()
        reports += [verify(*databases) for _ in range(2)]
    assert [listed(report) for report in reports if not report.ok] == []
    assert reports[3].sinks[0].events["unread"] and reports[-1].published > reports[0].published > 0


def test_what_retention_filters_and_baselines_explain_is_no_fault(database, topics, topic, open_db):
    picky, late, pruning = unique_name(), unique_name(), unique_name()
    write(database, topic, "z-baselined", published=True, age="-1h")
    database.execute(
        """INSERT INTO relay.audit (actor, action, subject, detail)
           VALUES ('', 'baseline', 'public.outbox', '{"newest_order": 1}')"""
    )
    write(database, topic, "a1", "a2", "a3", published=True, age="1h")
    # a1 expires, and then its replay looks as if it had been overtaken.
    write(database, topic, "b-expired", published=True, age="1h")
    topics.produce(topic, [record(event) for event in ("b-expired", "a1", "a2", "a3", "a1")])
    expire(topics, topic, 2)
    for sink in (picky, late, pruning):
        set_offset(database, topics, sink, topic, 5)
    take(database, late, topic, "a3", 3)
    take(database, late, topic, "a1", 4)
    database.execute("UPDATE relay.offsets SET pruned_below = 5 WHERE sink = %s", [pruning])
    db = open_db(database, sinks={picky: {"event_types": ["Other"]}, late: {"start": "latest"}})

    report = verify(db)
    assert (listed(report), report.unverifiable) == ({}, 2)
    assert {sink.name: sink.events for sink in report.sinks} == {
        picky: {},
        late: {"applied": 2, "before_start": 1},
        pruning: {"pruned": 3},
    }
    write(database, topic, "c-lost", published=True, age="-1h")
    assert listed(verify(db)) == {("missing", "topic"): ["c-lost"]}


def test_a_range_is_chosen_by_creation_however_late_the_publication(database, topics, topic, open_db):
    for event, age in (("a-before", "5h"), ("b-late", "3h"), ("c-lost", "3h"), ("d-after", "1h")):
        write(database, topic, event, published=True, age=age)
    write(database, "elsewhere", "e-other-topic", published=True, age="3h")
    topics.produce(topic, [record("b-late")])
    now = datetime.now(UTC)
    span = {"since": now - timedelta(hours=4), "until": now - timedelta(hours=2)}
    db = open_db(database)
    assert listed(verify(db, **span, topics=[topic])) == {("missing", "topic"): ["c-lost"]}
    assert listed(verify(db, **span)) == {("missing", "topic"): ["c-lost", "e-other-topic"]}


def test_compaction_is_no_loss_and_delete_mode_goes_by_the_headers(database, topics, topic, open_db):
    compacted_topics = topics.create(partitions=1, config={"cleanup.policy": "compact"})
    write(database, compacted_topics, "a1", published=True)
    report = verify(open_db(database))
    assert report.ok and report.unverifiable == 1 and "compacted" in report.notes[0]

    topics.produce(topic, [record("b2", 12), record("c1", 10), record("b1", 11)])
    report = verify(open_db(database, outbox={"after_publish": "delete"}), topics=[topic])
    assert listed(report) == {("out_of_order", "topic"): ["b1"]}
    assert "deletes published rows" in report.notes[0]


def test_memory_does_not_grow_with_the_range(database, topics, topic, open_db):
    def peak_with(first, last):
        database.execute(
            """INSERT INTO outbox (aggregate_type, aggregate_id, event_type, event_id, topic, published_at)
               SELECT 'order', 'a', 'Made', 'a' || n, %s, now() FROM generate_series(%s::int, %s) n""",
            [topic, first, last],
        )
        topics.produce(topic, [record(f"a{n}") for n in range(first, last + 1)])
        db = open_db(database)
        tracemalloc.start()
        try:
            report = verify(db)
            assert (report.ok, report.in_topics) == (True, last)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    small = peak_with(1, 4000)
    assert peak_with(4001, 16000) < 1.5 * small
