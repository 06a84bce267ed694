from datetime import timedelta
from decimal import Decimal

import pytest
from alembic import command
from shop import orders
from shop.database import CustomerTotal
from shop.totals import add_payment

from relay.idempotency import KeyReused
from relay.testing import deliver, emitted, fire_scheduled, make_event

PRICE = Decimal("12.50")


def types(events):
    return [event.type for event in events]


def test_an_order_is_announced(session):
    order = orders.place(session, "key", "ada", PRICE)
    [event] = emitted(session)
    assert (event.type, event.aggregate_id) == ("OrderPlaced", str(order))
    assert event.payload == {"order": order, "customer": "ada", "total": "12.50"}


def test_an_order_that_rolls_back_leaves_no_event_and_no_reminder(session):
    orders.place(session, "key", "ada", PRICE)
    session.rollback()
    assert fire_scheduled(session) == emitted(session) == []


def test_a_repeated_request_places_one_order(session):
    assert orders.place(session, "key", "ada", PRICE) == orders.place(session, "key", "ada", PRICE)
    with pytest.raises(KeyReused):
        orders.place(session, "key", "ada", 2 * PRICE)
    assert types(emitted(session)) == ["OrderPlaced"]


def test_an_unpaid_order_gets_a_reminder_after_half_an_hour(session):
    orders.place(session, "key", "ada", PRICE)
    assert fire_scheduled(session, until=timedelta(minutes=29)) == []
    assert types(fire_scheduled(session, until=timedelta(minutes=30))) == ["PaymentReminder"]


def test_paying_cancels_the_reminder(session):
    order = orders.place(session, "key", "ada", PRICE)
    assert [orders.pay(session, order), orders.pay(session, order)] == [True, False]
    fire_scheduled(session)
    assert types(emitted(session)) == ["OrderPlaced", "OrderPaid"]


def test_each_payment_counts_once(session, relay_toml):
    for key in ("first", "second"):
        orders.pay(session, orders.place(session, key, "ada", PRICE))
    deliver("shop-totals", 2 * emitted(session), session, settings=relay_toml)
    assert session.get_one(CustomerTotal, "ada").paid == 2 * PRICE


def test_a_bad_payment_is_parked_and_others_go_on(session):
    bad, good = (make_event({"customer": "ada", "total": total}) for total in ("plenty", "1.00"))
    result = deliver(add_payment, [bad, good], session)
    assert (list(result.parked), result.applied) == ([bad.id], [good.id])


def test_the_migrations_match_the_models(engine, alembic_config):
    command.check(alembic_config)
