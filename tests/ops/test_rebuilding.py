"""docs/rebuilding.md, step by step, while an application writes and a reader reads."""

import re
import shlex
import sys
import threading
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from tests.support.runner import ROOT
from tests.support.topics import unique_name
from tests.support.waiting import wait_until

EXAMPLE = ROOT / "examples" / "read_model"


@contextmanager
def reading(database):
    """Yields the list of a reader's answers so far. Any error of the reader fails the test."""
    answers, stop = [], threading.Event()

    def read():
        with database.connect(autocommit=True) as conn:
            while not stop.wait(0.01):
                query = "SELECT coalesce(sum(version), 0) FROM order_read_model"
                answers.append(conn.execute(query).fetchone()[0])

    with ThreadPoolExecutor(1) as pool:
        reader = pool.submit(read)
        try:
            yield answers
        finally:
            stop.set()
        reader.result()


def test_the_manuals_rebuild_under_traffic(relay, database, topic):
    old = unique_name("view")
    new = f"{old}-v2"

    def own(text):
        return text.replace("order-view", old).replace("outbox.event.order", topic)

    page = own((ROOT / "docs" / "rebuilding.md").read_text())
    blocks = re.findall(r"^```\w+\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    create, new_settings, first_wait, second_wait, swap, retire = blocks
    old_sinks = tomllib.loads(own((EXAMPLE / "relay.toml").read_text()))["sinks"]
    settings = {"outbox": {"topic": topic}, "sinks": old_sinks | tomllib.loads(new_settings)["sinks"]}
    options = {"database": database, "settings": settings}

    def run(block, expect=0):
        command, _, output = block.partition("\n")
        done = relay.run(*shlex.split(command)[2:], expect=expect, **options)
        assert done.stdout.startswith(output)
        return done

    def more_arrives():
        seen = answers[-1]
        wait_until(lambda: answers[-1] > seen, what="the reader to see new events")

    database.execute((EXAMPLE / "schema.sql").read_text())
    writer = [sys.executable, ROOT / "examples" / "order_writer.py", "--pause", "0.02"]
    application = relay.workspace.start("orders", writer, env={"RELAY_DATABASE_URL": database.url})
    relay.start("publish", **options)
    old_sink = relay.start("sink", old, **options)
    with reading(database) as answers:
        wait_until(lambda: database.value("SELECT count(*) FROM order_read_model") > 30)
        database.execute(create)
        relay.start("sink", new, **options)
        run(first_wait)
        assert "is running" in run(retire, expect=1).stderr
        more_arrives()
        assert old_sink.stop() == 0
        run(second_wait)
        database.execute(swap)
        more_arrives()
        run(retire)
        database.execute("DROP TABLE order_read_model_v1")
        more_arrives()
    assert answers == sorted(answers)

    application.stop()
    wait_until(lambda: not database.value("SELECT count(*) FROM outbox WHERE published_at IS NULL"))
    run(second_wait)
    expected = "SELECT id, customer, total, status, 'Order' || initcap(status) FROM orders ORDER BY 1"
    built = "SELECT order_id, customer, total, status, last_event FROM order_read_model ORDER BY 1"
    assert database.execute(built) == database.execute(expected)
    assert old not in relay.run("status", **options).stdout.replace(new, "")
    relay.run("verify", **options)
