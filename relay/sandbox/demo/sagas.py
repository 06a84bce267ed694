"""Checkouts run as sagas across four databases, while replies are lost and daemons are killed."""

from concurrent.futures import ThreadPoolExecutor
from itertools import islice

from relay.sandbox.demo import saga_audit, shop
from relay.sandbox.demo.runner import count, start_demo

ORDERS = 100
TIMEOUT_SECONDS = 2
VICTIMS = {"payments": ", with charges on their way", "orders": ", which runs the sagas"}


def run() -> bool:
    """Runs the demo, and returns whether it found no fault."""
    with start_demo() as runner:
        with ThreadPoolExecutor() as pool:
            urls = dict(zip(shop.TABLES, pool.map(runner.create_database, shop.TABLES), strict=True))
        databases = {service: runner.connect(url) for service, url in urls.items()}
        runner.create_topics(*shop.TOPICS, partitions=2)

        def start(service: str) -> None:
            runner.start(service, urls[service], "run", env=shop.settings(service))

        for service, tables in shop.TABLES.items():
            databases[service].execute(tables)
            start(service)
        runner.say(f"Each service has a database and a `relay run`: {', '.join(urls)}")
        runner.say("A checkout reserves stock, charges payment and requests shipping")
        runner.say("Any of the three may decline, and some replies are lost")
        orders, checkout, waiting = (
            databases["orders"],
            shop.checkout(TIMEOUT_SECONDS),
            shop.new_orders(ORDERS),
        )

        def place(number: int) -> None:
            for order_id, order in islice(waiting, number):
                shop.place(orders, checkout, order_id, order)

        def placed() -> int:
            return count(orders, "SELECT count(*) FROM orders")

        def finished() -> int:
            return count(orders, "SELECT count(DISTINCT order_id) FROM outcomes")

        def reserved() -> int:
            return count(databases["stock"], "SELECT count(*) FROM moves WHERE amount > 0")

        def kill_in_a_rush(service: str) -> None:
            before = reserved()
            place(ORDERS // 4)
            runner.wait_until(lambda: reserved() > before, "stock to be reserved")
            runner.kill(service, VICTIMS[service])
            start(service)

        with runner.showing({"placed": placed, "finished": finished}):
            place(ORDERS // 4)
            runner.wait_until(lambda: finished() >= ORDERS // 8, "the first checkouts")
            for service in VICTIMS:
                kill_in_a_rush(service)
            place(ORDERS)
            runner.say(
                "The last order is placed. Lost replies time out, and their steps are retried or undone"
            )
            runner.wait_until(lambda: finished() == ORDERS, "every checkout to finish")

        runner.say("Every saga has ended; comparing the four databases")
        claim = "every order was shipped and paid for once, or undone in full."
        return runner.verdict(saga_audit.figures(databases), saga_audit.faults(databases), claim)
