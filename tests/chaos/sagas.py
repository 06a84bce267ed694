"""Checkouts under random faults. The demo's shop is the workload; the verdict uses none of the product's code."""

import contextlib
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import psycopg
from confluent_kafka import KafkaException

from relay.sandbox.demo import shop
from tests.chaos.faults import Injector, standard_faults
from tests.chaos.rig import Fleet, Rig
from tests.support.waiting import wait_until

RATE = 10
LEAST_SECONDS = 20
TIMEOUT_SECONDS = 8
SETTLE_SECONDS = 600
REPLICAS = {"orders": 2, "stock": 1, "payments": 2, "shipping": 1}


def run(sagas, seed):
    began = time.monotonic()

    def say(text):
        print(f"{time.monotonic() - began:6.1f} s  {text}", flush=True)

    with Rig() as rig, Fleet(rig) as fleet, ThreadPoolExecutor(1) as pool:
        databases = {service: rig.database(number % 2) for number, service in enumerate(shop.TABLES)}
        for topic in shop.TOPICS:
            rig.topics.create(topic, partitions=4)
        for service, database in databases.items():
            database.execute(shop.TABLES[service])
            for number in range(1, REPLICAS[service] + 1):
                fleet.add(f"{service}-{number}", "run", database=database, env=shop.settings(service))
        opening, stopping = totals(databases), Event()
        placing = pool.submit(_place_orders, databases["orders"], sagas, seed, stopping)
        try:
            injector = Injector(fleet, standard_faults(rig, fleet), seed, say)
            injector.run(placing.done)
        finally:
            stopping.set()
        placing.result()
        say("Faults are over")
        _settle(rig, fleet, databases, sagas)
        figures = {**dict(injector.done.most_common()), "faults in all": injector.done.total()}
        figures |= _figures(databases)
        found = audit(databases, opening, sagas) | {"unexpected errors": len(fleet.surprises())}
        for label, figure in (figures | found).items():
            print(f"{label:<34}{figure:>10,}")
        for line in fleet.surprises()[:5]:
            print(line)
        say("Done")
        return not any(found.values())


def _place_orders(database, count, seed, stopping):
    checkout, began = shop.checkout(TIMEOUT_SECONDS), time.monotonic()
    gap = max(1 / RATE, LEAST_SECONDS / count)
    waiting = list(enumerate(shop.new_orders(count, seed)))[::-1]
    while waiting and not stopping.wait(0.2):
        with (
            contextlib.suppress(psycopg.OperationalError),
            psycopg.connect(database.url, autocommit=True) as conn,
        ):
            while waiting and not stopping.wait(max(began + waiting[-1][0] * gap - time.monotonic(), 0)):
                shop.place(conn, checkout, *waiting[-1][1])
                waiting.pop()


def _settle(rig, fleet, databases, sagas):
    """Waits for the stragglers too: a late command must have had its chance to do harm."""

    def still():
        fleet.check_running()
        if databases["orders"].value("SELECT count(DISTINCT order_id) FROM outcomes") < sagas:
            return False
        stored = {}
        for database in databases.values():
            if database.value("SELECT count(*) FROM outbox WHERE published_at IS NULL"):
                return False
            rows = database.execute("SELECT topic, partition, next_offset FROM relay.offsets")
            stored |= {(topic, partition): offset for topic, partition, offset in rows}
        with contextlib.suppress(KafkaException):
            return all(
                stored.get((topic, partition), 0) >= end
                for topic in shop.TOPICS
                for partition, end in rig.topics.end_offsets(topic).items()
            )

    deadline = time.monotonic() + SETTLE_SECONDS  # past it, the audit counts what is unfinished
    wait_until(lambda: still() or time.monotonic() > deadline, 2 * SETTLE_SECONDS, interval=1)


def _figures(databases):
    orders = databases["orders"]
    noted = Counter(dict(orders.execute("SELECT what, count(*) FROM relay.saga_step GROUP BY what")))
    return {
        **dict(orders.execute("SELECT status, count(*) FROM relay.saga_instance GROUP BY 1 ORDER BY 1 DESC")),
        "timeouts": noted["timed out"],
        "late or repeated replies": noted["ignored"],
        "refunds": databases["payments"].value("SELECT count(*) FROM moves WHERE amount < 0"),
    }


def totals(databases):
    return {name: databases[name].value("SELECT sum(amount) FROM balances") for name in ("payments", "stock")}


def audit(databases, opening, sagas):
    """Counts of what is wrong, from the rows alone. `opening` is what `totals` gave before the first order."""
    orders = databases["orders"].execute("SELECT id, price, quantity FROM orders")
    statuses = dict(databases["orders"].execute("SELECT saga_id, status FROM relay.saga_instance"))
    ended = {order: status for order, status in statuses.items() if status in ("completed", "compensated")}
    completed = [row for row in orders if ended.get(row[0]) == "completed"]
    told = Counter(databases["orders"].execute("SELECT order_id, outcome FROM outcomes"))
    shipped = Counter(databases["shipping"].column("SELECT order_id FROM shipments"))
    found = {
        "unfinished sagas": sagas - len(ended),
        "wrong outcome events": _difference(told, Counter(ended.items())),
        "wrong shipments": _difference(shipped, Counter(row[0] for row in completed)),
    }
    ledgers = (
        ("payments", "money", "charges or refunds", 1),
        ("stock", "stock", "reservations or releases", 2),
    )
    for name, goods, moves, column in ledgers:
        database, owed = databases[name], {row[0]: row[column] for row in completed}
        net = dict(
            database.execute("SELECT order_id, sum(amount) FROM moves GROUP BY 1 HAVING sum(amount) <> 0")
        )
        sold = database.value("SELECT amount FROM balances WHERE holder = 'sold'")
        found |= {
            f"doubled {moves}": database.value(
                "SELECT count(*) - count(DISTINCT (order_id, amount > 0)) FROM moves"
            ),
            f"orders with wrong {goods}": sum(
                net.get(order) != owed.get(order) for order in net.keys() | owed.keys()
            ),
            f"{goods} not conserved": abs(totals(databases)[name] - opening[name])
            + abs(sold - sum(owed.values())),
        }
    return found


def _difference(one, other):
    return (one - other).total() + (other - one).total()
