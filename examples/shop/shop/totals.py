"""A sink's handler. It gets the sink's psycopg connection, whose transaction also records the event."""


def add_payment(event, conn):
    conn.execute(
        """INSERT INTO customer_totals AS totals (customer, paid) VALUES (%(customer)s, %(total)s)
           ON CONFLICT (customer) DO UPDATE SET paid = totals.paid + excluded.paid""",
        event.payload,
    )
