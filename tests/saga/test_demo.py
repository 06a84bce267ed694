import re

import pytest

from relay.sandbox.demo import saga_audit, shop
from tests.chaos import sagas as chaos


@pytest.mark.long
def test_the_demo_survives_declines_lost_replies_and_kills(relay):
    text = relay.run("demo", "--saga", timeout=220).stdout
    assert re.findall(r"SIGKILL to (\w+)", text) == ["payments", "orders"]
    counts = {label: int(count) for label, count in re.findall(r"^([a-z ]+?)  +(\d+) *$", text, re.M)}
    assert counts["completed"] + counts["compensated"] == counts["orders"] == 100
    assert counts["charges"] - counts["refunds"] == counts["completed"] > 0
    assert min(counts["refunds"], counts["replies lost"]) > 0
    assert "PASSED" in text


# A service, what goes wrong in it, and the fault that the demo and the fault suite must each count.
DAMAGE = [
    ("orders", "DELETE FROM outcomes WHERE order_id = 'undone'", "unfinished", "wrong outcome events"),
    (
        "payments",
        "INSERT INTO moves VALUES ('undone', 7), ('undone', -7)",
        "doubled",
        "doubled charges or refunds",
    ),
    ("payments", "DELETE FROM moves WHERE amount < 0", "half done", "orders with wrong money"),
    ("stock", "DELETE FROM moves", "half done", "orders with wrong stock"),
    ("shipping", "INSERT INTO shipments VALUES ('undone')", "half done", "wrong shipments"),
    (
        "payments",
        "UPDATE balances SET amount = 0 WHERE holder = 'customer-2'",
        "money astray",
        "money not conserved",
    ),
    ("stock", "UPDATE balances SET amount = amount + 1", "stock astray", "stock not conserved"),
    ("orders", "UPDATE relay.saga_instance SET status = 'stuck'", None, "unfinished sagas"),
]


class OneConnection:
    """Lets the fault suite's audit see damage that is not committed."""

    def __init__(self, conn):
        self.conn = conn

    def execute(self, query):
        return self.conn.execute(query).fetchall()

    def column(self, query):
        return [row[0] for row in self.execute(query)]

    def value(self, query):
        return self.column(query)[0]


def test_both_verdicts_count_each_fault(new_database):
    conns = {name: new_database(migrated=name == "orders").connect(autocommit=True) for name in shop.TABLES}
    for name, conn in conns.items():
        conn.execute(shop.TABLES[name])
    databases = {name: OneConnection(conn) for name, conn in conns.items()}
    opening = chaos.totals(databases)
    for order, outcome in (("done", "completed"), ("undone", "compensated")):
        shop.place(conns["orders"], shop.checkout(1), order, {"quantity": 2, "price": 7})
        conns["orders"].execute("INSERT INTO outcomes VALUES (%s, %s)", [order, outcome])
        conns["orders"].execute(
            "UPDATE relay.saga_instance SET status = %s WHERE saga_id = %s", [outcome, order]
        )
    for order, sign in (("done", 1), ("undone", 1), ("undone", -1)):
        shop._sell(conns["stock"], order, "shelf", 2 * sign)
        shop._sell(conns["payments"], order, "customer-1", 7 * sign)
    conns["shipping"].execute("INSERT INTO shipments VALUES ('done')")
    assert not any([*saga_audit.faults(conns).values(), *chaos.audit(databases, opening, 2).values()])

    for service, damage, in_demo, in_suite in DAMAGE:
        with conns[service].transaction(force_rollback=True):
            conns[service].execute(damage)
            assert in_demo is None or saga_audit.faults(conns)[in_demo], damage
            assert chaos.audit(databases, opening, 2)[in_suite], damage
