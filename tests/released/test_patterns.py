"""A released sink gets a pattern, under the role that it had."""

from tests.released.test_grants import missing_grants
from tests.support.checker import check_inbox
from tests.support.topics import unique_name
from tests.support.writers import Writers


def test_a_sink_goes_from_a_name_to_a_pattern_and_back(released, relay, old_database, new_role, topics):
    database, sink, prefix = old_database, unique_name(), unique_name()
    named, matched = (
        {"outbox": {"enabled": False}, "sinks": {sink: {"topics": [f"{prefix}.{ending}"]}}}
        for ending in ("order", "*")
    )
    role, url = new_role(database)
    [grants] = missing_grants(released, role, database=database, settings=named)
    database.execute(grants)
    relay.run("migrate", database=database)
    assert missing_grants(relay, role, database=database, settings=matched) == []

    topics.create(f"{prefix}.order")
    topics.create(f"{prefix}.payment")
    payments = Writers(database, aggregate_type="payment", transactions=20).run()
    for runner, settings in ((released, named), (relay, matched), (released, named)):
        orders = Writers(database, transactions=20).run()
        relay.run(
            "publish",
            "--drain",
            database=database,
            settings={"outbox": {"topic": prefix + ".{aggregate_type}"}},
        )
        runner.run("sink", sink, "--drain", database=url, settings=settings)

    payments = [event._replace(aggregate=f"payment of {event.aggregate}") for event in payments]
    check_inbox([*orders, *payments], database, sink).assert_clean()
