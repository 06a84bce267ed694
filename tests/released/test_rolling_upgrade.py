"""Released daemons work through today's migration, restart after it, and share the work with today's."""

import pytest

from tests.released.scenes import HANDLER, NO_RETRIES, effects, parked, write
from tests.support.checker import check, check_topic
from tests.support.runner import QUICK_SESSIONS
from tests.support.topics import unique_name
from tests.support.writers import Writers


def wait_for_work(*pairs):
    """Returns once each (publisher, sink) has carried more events than it had at the call."""
    for pair in pairs:
        for daemon, name in zip(
            pair, ("relay_outbox_published_total", "relay_sink_applied_total"), strict=True
        ):
            wait_for_growth(daemon, name)


def wait_for_growth(daemon, metric):
    goal = (daemon.metric(metric) or 0) + 20
    daemon.wait_for(lambda: (daemon.metric(metric) or 0) >= goal, what=f"{metric} to reach {goal}")


def stop(pair):
    assert [daemon.stop() for daemon in pair] == [0, 0]


@pytest.mark.parametrize("after_publish", ["mark", pytest.param("delete", marks=pytest.mark.long)])
def test_an_upgrade_under_load(released, relay, old_database, topics, topic, after_publish):
    database, sink = old_database, unique_name()
    settings = {
        "outbox": {"topic": topic, "after_publish": after_publish},
        "sinks": {sink: {"topics": [topic], "python": HANDLER}},
    }
    own = {"database": database, "settings": settings | NO_RETRIES, "env": QUICK_SESSIONS}

    def start(version):
        return version.start("publish", **own), version.start("sink", sink, **own)

    # This hold is made by the released sink, grows at every stage, and is freed while both versions run.
    [refused] = write(database, "stuck", refused=True)
    with Writers(database, threads=2, rate=200) as writers:
        old = start(released)
        wait_for_work(old)

        assert "applied migration" in relay.run("migrate", **own).stdout
        write(database, "stuck")
        wait_for_work(old)

        stop(old)
        old = start(released)
        write(database, "stuck")
        wait_for_work(old)

        new = start(relay)
        wait_for_work(new, old)
        write(database, "stuck")
        assert parked(relay, **own)[refused] == "parked"
        database.execute("DELETE FROM refused")
        released.run("parked", "retry", refused, **own)
        new[1].wait_for(lambda: refused in effects(database))
        write(database, "stuck")
        wait_for_work(new, old)

        stop(old)
        wait_for_work(new)

    committed = writers.committed()
    new[1].wait_for(lambda: len(set(effects(database))) >= len(committed))
    relay.run("status", **own)
    stop(new)
    records = topics.read(topic)
    check_topic(committed, records).assert_clean()
    assert len(records) == len(committed)
    check(committed, effects(database)).assert_clean()
    daemons = [*released.processes, *relay.processes]
    errors = [line for daemon in daemons for line in daemon.logs(level="error")]
    # On a busy machine a migration's ALTER TABLE can outlast a daemon's lock timeout, which it logs and waits out.
    assert [line for line in errors if "55P03" not in line.get("error", "")] == []
    assert [line for daemon in relay.processes for line in daemon.logs(level="warning")] == []
