"""Placing and paying for orders. The caller commits, and each change commits with its events."""

from datetime import timedelta
from decimal import Decimal

from sqlalchemy.orm import Session

import relay
from relay.idempotency import once
from shop.database import Order

REMIND_AFTER = timedelta(minutes=30)


def place(session: Session, key: str, customer: str, total: Decimal, remind_after=REMIND_AFTER) -> int:
    """Returns the order's id. A request that is sent again with its `key` gets the same order."""

    def work() -> int:
        order = Order(customer=customer, total=total)
        session.add(order)
        session.flush()
        payload = _payload(order)
        relay.emit(session, "order", order.id, "OrderPlaced", payload)
        relay.emit_at(
            session,
            remind_after,
            "order",
            order.id,
            "PaymentReminder",
            payload,
            schedule_key=_reminder(order),
        )
        return order.id

    return once(session, f"{customer} place", key, {"total": total}, work).response


def pay(session: Session, order_id: int) -> bool:
    """Returns False if the order was already paid."""
    order = session.get_one(Order, order_id, with_for_update=True)
    if order.status == "paid":
        return False
    order.status = "paid"
    relay.cancel_scheduled(session, _reminder(order))
    relay.emit(session, "order", order.id, "OrderPaid", _payload(order))
    return True


def _payload(order: Order) -> dict:
    return {"order": order.id, "customer": order.customer, "total": f"{order.total:.2f}"}


def _reminder(order: Order) -> str:
    return f"remind:{order.id}"
