"""`python -m tests.outbox.transactions.freezing STEP ARGUMENTS` is a `relay` that freezes once, after that step."""

import signal
import sys

from relay.cli import main
from relay.outbox.delivery import Delivery
from relay.outbox.delivery.transactional_producer import TransactionalProducer
from relay.outbox.store import Store
from relay.outbox.store.intents import Intents

STEPS = {
    "takeover": (Intents, "take_over"),
    "claim": (Delivery, "route"),
    "records": (TransactionalProducer, "send"),
    "number": (TransactionalProducer, "send_number"),
    "settlement": (Store, "settle"),
    "intent": (Intents, "write"),
    "kafka-commit": (TransactionalProducer, "commit"),
    "store-commit": (Delivery, "committed"),
}


def freeze_after(owner, name):
    original = getattr(owner, name)

    def once(*arguments, **options):
        result = original(*arguments, **options)
        setattr(owner, name, original)
        signal.raise_signal(signal.SIGSTOP)
        return result

    setattr(owner, name, once)


def is_frozen(process):
    with open(f"/proc/{process.pid}/stat") as status:
        return status.read().rpartition(")")[2].split()[0] == "T"


if __name__ == "__main__":
    freeze_after(*STEPS[sys.argv[1]])
    main(sys.argv[2:])
