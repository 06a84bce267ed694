"""Adding is not idempotent, and need not be: each event takes effect once."""

from decimal import Decimal

import relay

ADD = """
INSERT INTO customer_totals AS t (customer, orders, spent) VALUES (%s, 1, %s)
ON CONFLICT (customer) DO UPDATE SET orders = t.orders + 1, spent = t.spent + excluded.spent
RETURNING spent
"""


def on_order_paid(event, conn):
    customer, total = event.payload["customer"], Decimal(event.payload["total"])
    (spent,) = conn.execute(ADD, [customer, total]).fetchone()
    relay.emit(conn, "customer", customer, "SpendingChanged", {"spent": spent})
