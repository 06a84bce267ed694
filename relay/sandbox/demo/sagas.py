"""Checkouts run as sagas across four databases, while replies are lost and daemons are killed."""

from concurrent.futures import ThreadPoolExecutor
from itertools import islice

from relay.sandbox.demo import books, shop
from relay.sandbox.demo.stage import count, staged

ORDERS = 100
TIMEOUT_SECONDS = 2
VICTIMS = {"payments": ", with charges on their way", "orders": ", which runs the sagas"}


def run() -> bool:
    """True if the verdict is clean."""
    with staged() as stage:
        with ThreadPoolExecutor() as pool:
            urls = dict(zip(shop.TABLES, pool.map(stage.create_database, shop.TABLES), strict=True))
        databases = {service: stage.connect(url) for service, url in urls.items()}
        stage.create_topics(*shop.TOPICS, partitions=2)

        def start(service: str) -> None:
            stage.start(service, urls[service], "run", env=shop.settings(service))

        for service, tables in shop.TABLES.items():
            databases[service].execute(tables)
            start(service)
        stage.say(f"Each service has a database and a `relay run`: {', '.join(urls)}")
        stage.say("A checkout reserves stock, charges payment and requests shipping")
        stage.say("Any of the three may decline, and some replies are lost")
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
            stage.wait_until(lambda: reserved() > before, "stock to be reserved")
            stage.kill(service, VICTIMS[service])
            start(service)

        with stage.showing({"placed": placed, "finished": finished}):
            place(ORDERS // 4)
            stage.wait_until(lambda: finished() >= ORDERS // 8, "the first checkouts")
            for service in VICTIMS:
                kill_in_a_rush(service)
            place(ORDERS)
            stage.say(
                "The last order is placed. Lost replies time out, and their steps are retried or undone"
            )
            stage.wait_until(lambda: finished() == ORDERS, "every checkout to finish")

        stage.say("Every saga has ended; comparing the four databases")
        claim = "every order was shipped and paid for once, or undone in full."
        return stage.verdict(books.figures(databases), books.faults(databases), claim)
