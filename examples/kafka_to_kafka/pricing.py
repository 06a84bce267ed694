"""The output commits with the input's dedup record and offset, and a transactional publisher sends it once."""

import relay


def on_payment(event, conn):
    cents = event.payload["cents"]
    priced = {"payment": event.id, "cents": cents, "fee_cents": 25 + cents // 100}
    relay.emit(conn, "account", event.aggregate_id, "PaymentPriced", priced, cause=event)
