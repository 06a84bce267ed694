"""Orders go from one database to another, while a publisher and then the sink are killed."""

import time

from relay.sandbox.demo import audit
from relay.sandbox.demo.runner import Connection, DemoRunner, count, start_demo
from relay.sandbox.demo.service import STATUSES, OrderService

TOPIC = "outbox.event.order"
PUBLISHERS = ("publisher-1", "publisher-2")
SINK = ("sink", "order-view", "--topic", TOPIC)
EVENTS_BETWEEN_CRASHES = 500

WAITING_TO_MARK = """
SELECT application_name FROM pg_locks JOIN pg_stat_activity USING (pid)
WHERE relation = 'outbox'::regclass AND NOT granted AND application_name = ANY(%s)
"""
HISTORY = "SELECT order_id, status, event_id FROM order_history"
INBOX = "SELECT payload->>'orderId', payload->>'status', event_id FROM inbox_events ORDER BY id"


def run() -> bool:
    """Runs the demo, and returns whether it found no fault."""
    with start_demo() as runner:
        source_url, target_url = runner.create_database("orders"), runner.create_database("order_view")
        source, target = runner.connect(source_url), runner.connect(target_url)
        runner.create_topics(TOPIC)
        for name in PUBLISHERS:
            runner.start(name, source_url, "publish")
        runner.start("sink", target_url, *SINK)
        runner.say(f"Two publishers and a sink carry: orders -> {TOPIC} -> order_view")

        def delivered() -> int:
            return count(target, "SELECT count(*) FROM inbox_events")

        def let_events_flow() -> None:
            goal = delivered() + EVENTS_BETWEEN_CRASHES
            runner.wait_until(lambda: delivered() >= goal, "events to be delivered")

        counters = {
            "written": lambda: count(source, "SELECT count(*) FROM outbox"),
            "published": lambda: count(source, "SELECT count(published_at) FROM outbox"),
            "delivered": delivered,
        }
        with runner.showing(counters), OrderService(runner.connect(source_url)) as service:
            runner.say(f"Orders move through {', '.join(STATUSES)}; some transactions roll back")
            let_events_flow()
            runner.wait_until(lambda: _kill_a_publisher(runner, source), "a publisher to be caught mid-batch")
            let_events_flow()
            runner.kill("sink")
            runner.start("sink", target_url, *SINK)
            runner.say("A new sink takes over when the dead one's session has timed out")
            let_events_flow()

        runner.say("The last order is written; draining, then comparing both databases and the topic")
        for name in list(runner.daemons):
            runner.stop(name)
        runner.run(source_url, "publish", "--drain")
        runner.run(target_url, *SINK, "--drain")
        return _judge(runner, source, target, service.rolled_back)


def _kill_a_publisher(runner: DemoRunner, source: Connection) -> bool:
    """Kills a publisher that has sent a batch and not yet marked it. A brief table lock keeps it at that point."""
    with source.transaction():
        source.execute("LOCK TABLE outbox IN SHARE MODE")
        time.sleep(0.1)
        caught = source.execute(WAITING_TO_MARK, [list(PUBLISHERS)]).fetchone()
        if caught:
            runner.kill(caught[0], ", after it sent a batch and before it marked it as published")
    return caught is not None


def _judge(runner: DemoRunner, source: Connection, target: Connection, rolled_back: int) -> bool:
    written = [audit.Change(*row) for row in source.execute(HISTORY)]
    inbox = [audit.Change(*row) for row in target.execute(INBOX)]
    topic = audit.read_topic(runner.brokers, TOPIC)
    figures = {
        "orders": len({change.order for change in written}),
        "rolled back": rolled_back,
        "written": len(written),
        "in the topic": len(topic),
        "repeats dropped": len(topic) - len(set(topic)) - (len(inbox) - len(set(inbox))),
        "delivered": len(inbox),
    }
    claim = "every committed event arrived once, in its order's sequence."
    return runner.verdict(figures, audit.faults(written, topic, inbox), claim)
