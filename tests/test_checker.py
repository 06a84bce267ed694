import ast
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support import checker
from tests.support.checker import Written, check, check_topic
from tests.support.topics import Record, Topics
from tests.support.waiting import wait_until
from tests.support.writers import COMMON_OUTBOX, Writers

COMMITTED = [Written(name, name[0], int(name[1])) for name in ("a1", "a2", "a3", "b1", "b2")]


@pytest.mark.parametrize(
    ("arrived", "faults"),
    [
        ("b1 a1 a2 b2 a3", {}),
        ("a1 a3 b1 b2", {"lost": ["a2"]}),
        ("a1 a2 a3 x1 b1 b2", {"phantom": ["x1"]}),
        ("a1 a2 a3 a1 b1 b2", {"doubled": ["a1"]}),
        ("a3 a1 a2 b1 b2", {"overtaken": ["a1", "a2"]}),
        ("a1 a3 a2 a3 b2 x1", {"lost": ["b1"], "phantom": ["x1"], "doubled": ["a3"], "overtaken": ["a2"]}),
    ],
)
def test_each_fault_is_named_and_a_topic_may_only_repeat(arrived, faults):
    findings = check(COMMITTED, arrived.split())
    assert findings.faults() == faults
    for kind in faults:
        with pytest.raises(AssertionError, match=kind):
            findings.assert_clean()
    records = [Record(0, 0, None, None, [("id", name.encode())], 0) for name in arrived.split()]
    assert check_topic(COMMITTED, records).faults() == {k: v for k, v in faults.items() if k != "doubled"}


def test_an_aggregate_spread_over_partitions_has_no_order():
    records = [Record(int(e.id == "a3"), 0, None, None, [("id", e.id.encode())], 0) for e in COMMITTED]
    assert check_topic(COMMITTED, records).faults() == {"overtaken": ["a3"]}


def test_a_run_that_wrote_nothing_does_not_pass():
    with pytest.raises(AssertionError, match="Nothing committed"):
        check([], [])


def test_the_checker_shares_no_code_with_the_product():
    nodes = list(ast.walk(ast.parse(Path(checker.__file__).read_text())))
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    assert modules <= {"collections", "dataclasses", "typing"}


@pytest.mark.parametrize(("pollers", "faults"), [(1, set()), (3, {"overtaken"})])
def test_row_level_skip_locked_pollers_break_order(empty_database, topics, topic, pollers, faults):
    claim = """
        UPDATE outbox SET published_at = now() WHERE id IN (
          SELECT id FROM outbox WHERE published_at IS NULL ORDER BY id LIMIT 30 FOR UPDATE SKIP LOCKED)
        RETURNING id, aggregate_id, event_id
    """
    empty_database.execute(COMMON_OUTBOX)
    writers = Writers(empty_database, transactions=400, pause=0)
    committed = writers.run()
    assert writers.rolled_back
    assert {event.id for event in committed} == set(writers.acknowledged)
    first = threading.Lock()

    def poll():
        conn, own = empty_database.connect(), Topics(topics.brokers)
        while rows := sorted(conn.execute(claim)):
            # One poller is slow once, as any can be, so that the outcome does not depend on luck.
            if pollers > 1 and first.acquire(blocking=False):
                wait_until(lambda: topics.count(topic) >= len(committed) - len(rows))
            own.produce(topic, [{"key": key, "headers": {"id": event_id}} for _, key, event_id in rows])
            conn.commit()

    with ThreadPoolExecutor(pollers) as pool:
        for poller in [pool.submit(poll) for _ in range(pollers)]:
            poller.result()
    assert set(check_topic(committed, topics.read(topic)).faults()) == faults
