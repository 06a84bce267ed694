"""Checks the saga demo's result from the four services' own tables, without asking the relay."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from relay.sandbox.demo import shop
from relay.sandbox.demo.runner import Connection, count


def _by_order(conn: Connection, query: str) -> defaultdict[str, list[Any]]:
    found = defaultdict(list)
    for order_id, value in conn.execute(query):
        found[order_id].append(value)
    return found


def _imbalance(conn: Connection, opening: int, sold: int) -> int:
    """How far the total is from where it began, plus how far the sales are from the completed orders'."""
    return abs(count(conn, "SELECT sum(amount) FROM balances") - opening) + abs(
        count(conn, "SELECT amount FROM balances WHERE holder = 'sold'") - sold
    )


def figures(databases: Mapping[str, Connection]) -> dict[str, int]:
    orders, payments = databases["orders"], databases["payments"]
    return {
        "orders": count(orders, "SELECT count(*) FROM orders"),
        "completed": count(orders, "SELECT count(*) FROM outcomes WHERE outcome = 'completed'"),
        "compensated": count(orders, "SELECT count(*) FROM outcomes WHERE outcome = 'compensated'"),
        "replies lost": sum(
            count(conn, "SELECT count(*) FROM lost_replies")
            for conn in databases.values()
            if conn is not orders
        ),
        "charges": count(payments, "SELECT count(*) FROM moves WHERE amount > 0"),
        "refunds": count(payments, "SELECT count(*) FROM moves WHERE amount < 0"),
    }


def faults(databases: Mapping[str, Connection]) -> dict[str, int]:
    outcomes = _by_order(databases["orders"], "SELECT order_id, outcome FROM outcomes")
    stock = _by_order(databases["stock"], "SELECT order_id, amount FROM moves")
    money = _by_order(databases["payments"], "SELECT order_id, amount FROM moves")
    shipments = _by_order(databases["shipping"], "SELECT order_id, 1 FROM shipments")
    unfinished = half_done = doubled = stock_sold = money_taken = 0
    for order, quantity, price in databases["orders"].execute("SELECT id, quantity, price FROM orders"):
        effects = stock[order], money[order], shipments[order]
        doubled += sum(times - 1 for each in (*effects, outcomes[order]) for times in Counter(each).values())
        expected = (quantity, price, 1) if "completed" in outcomes[order] else (0, 0, 0)
        stock_sold += expected[0]
        money_taken += expected[1]
        if not outcomes[order]:
            unfinished += 1
        elif tuple(map(sum, effects)) != expected:
            half_done += 1
    opening_money = shop.CUSTOMERS * shop.OPENING_BALANCE
    return {
        "unfinished": unfinished,
        "half done": half_done,
        "doubled": doubled,
        "money astray": _imbalance(databases["payments"], opening_money, money_taken),
        "stock astray": _imbalance(databases["stock"], shop.OPENING_STOCK, stock_sold),
    }
