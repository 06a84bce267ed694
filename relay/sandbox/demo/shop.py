"""The saga demo's four services. No table has a unique key that would hide a doubled effect."""

import random
from collections.abc import Callable, Iterator
from typing import Any

import relay
from relay.saga import Command, Declined, Saga, Step, participant
from relay.sandbox.demo.runner import Connection

CUSTOMERS = 50
OPENING_BALANCE = 1_000_000
OPENING_STOCK = 1_000_000
REPLIES, OUTCOMES = "checkout.replies", "checkout.outcomes"
TOPICS = (REPLIES, OUTCOMES, "stock.commands", "payments.commands", "shipping.commands")

_LOST = "CREATE TABLE lost_replies (order_id text NOT NULL);"
_LEDGER = """
CREATE TABLE balances (holder text PRIMARY KEY, amount bigint NOT NULL);
CREATE TABLE moves (order_id text NOT NULL, amount bigint NOT NULL);
"""
TABLES = {
    "orders": """
        CREATE TABLE orders (id text PRIMARY KEY, quantity bigint NOT NULL, price bigint NOT NULL);
        CREATE TABLE outcomes (order_id text NOT NULL, outcome text NOT NULL)""",
    "stock": f"{_LOST}{_LEDGER} INSERT INTO balances VALUES ('shelf', {OPENING_STOCK}), ('sold', 0)",
    "payments": f"""{_LOST}{_LEDGER} INSERT INTO balances
        SELECT 'customer-' || n, {OPENING_BALANCE} FROM generate_series(1, {CUSTOMERS}) n
        UNION ALL SELECT 'sold', 0""",
    "shipping": f"{_LOST} CREATE TABLE shipments (order_id text NOT NULL)",
}

# What goes wrong with an order, and for how many in a hundred. "lose" is a step, an action, and how many
# of its replies go missing.
_TROUBLES: list[tuple[int, dict[str, Any]]] = [
    (60, {}),
    (5, {"quantity": OPENING_STOCK + 1}),
    (8, {"price": OPENING_BALANCE + 1}),
    (8, {"address": None}),
    (4, {"lose": ["reserve", "do", 1]}),
    (4, {"lose": ["charge", "do", 1]}),
    (3, {"lose": ["ship", "do", 1]}),
    (4, {"lose": ["charge", "do", 1000]}),
    (4, {"lose": ["charge", "undo", 1], "address": None}),
]


def checkout(timeout: float) -> Saga:
    times: dict[str, Any] = {"timeout": timeout, "backoff": timeout / 10}
    steps = [
        Step("reserve", topic="stock.commands", command="Reserve", compensation="Release", **times),
        Step(
            "charge", topic="payments.commands", command="Charge", compensation="Refund", retries=2, **times
        ),
        Step("ship", topic="shipping.commands", command="Ship", pivot=True, retries=10, **times),
    ]
    return Saga("checkout", steps, outcome_topic=OUTCOMES)


def new_orders(count: int, seed: int = 0) -> Iterator[tuple[str, dict[str, Any]]]:
    chance = random.Random(seed)
    troubles = [trouble for share, trouble in _TROUBLES for _ in range(share)]
    chance.shuffle(troubles)
    for number in range(count):
        order = {
            "customer": f"customer-{chance.randint(1, CUSTOMERS)}",
            "quantity": chance.randint(1, 5),
            "price": chance.randint(100, 2000),
            "address": "1 Harbour Road",
        }
        yield f"order-{number + 1}", order | troubles[number % len(troubles)]


def place(conn: Connection, saga: Saga, order_id: str, order: dict[str, Any]) -> None:
    """Safe to call again when the answer to its commit was lost."""
    with conn.transaction():
        if saga.start(conn, order_id, order):
            conn.execute(
                "INSERT INTO orders VALUES (%s, %s, %s)", [order_id, order["quantity"], order["price"]]
            )


def on_outcome(event: relay.Event, conn: Connection) -> None:
    conn.execute("INSERT INTO outcomes VALUES (%s, %s)", [event.payload["saga_id"], event.payload["outcome"]])


def _sell(conn: Connection, order_id: str, holder: str, amount: int, refusal: str = "") -> None:
    """A negative amount goes back to the holder. Every caller locks 'sold' first, so none deadlocks."""
    change = "UPDATE balances SET amount = amount + %s WHERE holder = %s RETURNING amount"
    conn.execute(change, [amount, "sold"])
    [(left,)] = conn.execute(change, [-amount, holder])
    if left < 0:
        raise Declined(refusal)
    conn.execute("INSERT INTO moves VALUES (%s, %s)", [order_id, amount])


def _reserve(command: Command, conn: Connection) -> None:
    _sell(conn, command.saga_id, "shelf", command.data["quantity"], "out of stock")


def _release(command: Command, conn: Connection) -> None:
    _sell(conn, command.saga_id, "shelf", -command.data["quantity"])


def _charge(command: Command, conn: Connection) -> dict[str, int]:
    _sell(conn, command.saga_id, command.data["customer"], command.data["price"], "not enough money")
    return {"charged": command.data["price"]}


def _refund(command: Command, conn: Connection) -> None:
    _sell(conn, command.saga_id, command.data["customer"], -command.data["charged"])


def _ship(command: Command, conn: Connection) -> None:
    if not command.data["address"]:
        raise Declined("no address")
    conn.execute("INSERT INTO shipments VALUES (%s)", [command.saga_id])


Handler = Callable[[relay.Event, Connection], None]


def _losing_replies(handle: Handler) -> Handler:
    """Wraps a handler so that some replies are lost after the work is done, which the orchestrator cannot know."""

    def handle_and_lose(event: relay.Event, conn: Connection) -> None:
        handle(event, conn)
        command = event.payload
        step, action, attempts = command["data"].get("lose", (None, None, 0))
        if (command["step"], command["action"]) == (step, action) and command["attempt"] <= attempts:
            conn.execute("DELETE FROM outbox WHERE id = currval('outbox_id_seq')")
            conn.execute("INSERT INTO lost_replies VALUES (%s)", [command["saga_id"]])

    return handle_and_lose


stock = _losing_replies(participant({"Reserve": _reserve, "Release": _release}))
payments = _losing_replies(participant({"Charge": _charge, "Refund": _refund}))
shipping = _losing_replies(participant({"Ship": _ship}))


def settings(service: str) -> dict[str, str]:
    """The variables for this service's `relay run`."""
    if service == "orders":
        return {
            "RELAY_SINKS_CHECKOUT_TOPICS": REPLIES,
            "RELAY_SINKS_CHECKOUT_SAGAS": "true",
            "RELAY_SINKS_OUTCOMES_TOPICS": OUTCOMES,
            "RELAY_SINKS_OUTCOMES_PYTHON": f"{__name__}:on_outcome",
        }
    return {
        f"RELAY_SINKS_{service.upper()}_TOPICS": f"{service}.commands",
        f"RELAY_SINKS_{service.upper()}_PYTHON": f"{__name__}:{service}",
    }
