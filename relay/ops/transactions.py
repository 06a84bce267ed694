"""A transactional outbox as an operator sees it: who owns it, why it has stopped, and the reset that ends a stop."""

import time
import uuid
from dataclasses import asdict, dataclass
from datetime import datetime
from typing import Literal

from relay.errors import KafkaUnavailable, RelayError
from relay.errors.text import describe
from relay.kafka.cluster import Cluster
from relay.ops.database import RelayDatabase
from relay.outbox.candidacy import IS_COPY
from relay.outbox.delivery.outcomes import Outcomes
from relay.outbox.store import Store
from relay.outbox.store.intents import Intent, IntentState, OwnerState, unfinished
from relay.postgres import audit
from relay.postgres.connection import opening
from relay.postgres.queries import Queries

Outcome = Literal["published", "unpublished"]

_STATES: dict[Outcome, IntentState] = {"published": "committed", "unpublished": "aborted"}
_SECOND_LOOK = 0.05


@dataclass(frozen=True)
class OwnerStatus:
    """The publisher that last took a transactional outbox over. Its fields are keys of `relay status --json`."""

    publisher: str | None
    since: datetime | None
    alive: bool
    stopped: str | None  # why publishing waits for an operator


@dataclass(frozen=True)
class OpenBatch:
    """A batch whose rows are not settled, and what a reset makes of it."""

    sender: str
    number: int
    events: int
    records: list[dict[str, object]]  # the last one in each of a few of its topics
    outcome: Outcome | None  # None if neither its topics nor the operator say
    assumed: bool
    error: str | None  # why Kafka could not be asked


@dataclass(frozen=True)
class ResetPlan:
    """What a reset would do. Its fields are keys of `relay transactions reset --json`."""

    outbox: str
    stopped: str | None
    batches: list[OpenBatch]
    unpublished: int  # rows, those of the open batches included. With many, an estimate


def read_owner(outbox: Store) -> OwnerState | None:
    """None unless the outbox is transactional. A copy counts as stopped before any publisher has noticed.

    Call it outside a transaction, which would keep the owner from renewing its lock.
    """
    owner = outbox.intents.owner() if outbox.settings.outbox.transactional else None
    if owner and owner.token is not None and not owner.is_alive:
        time.sleep(_SECOND_LOOK)  # a living owner's lock is missing for an instant at each renewal
        owner = outbox.intents.owner()
    if owner and not owner.stopped and outbox.intents.is_copy():
        return owner._replace(stopped=IS_COPY)
    return owner


def owner_status(outbox: Store) -> OwnerStatus | None:
    owner = read_owner(outbox)
    return owner and OwnerStatus(owner.publisher, owner.since, owner.is_alive, owner.stopped)


class TransactionReset:
    """Gives an outbox a new identity in Kafka, and so ends a stop.

    The constructor changes nothing, and raises RelayError if there is nothing to reset. `assumed` decides only the
    batches that their topics say nothing of, so it never overrules Kafka.
    """

    def __init__(self, db: RelayDatabase, cluster: Cluster, assumed: Outcome | None) -> None:
        if (outbox := db.outbox) is None:
            raise RelayError(f"These settings describe no outbox in {db.name}.", fix="Use its publisher's.")
        if (owner := read_owner(outbox)) is None:
            raise RelayError(
                f"{outbox.name} is not published in Kafka transactions, so there is nothing to reset.",
                fix="Use the settings of a publisher that has outbox.transactional = true.",
            )
        if owner.is_alive and not owner.stopped:
            raise RelayError(
                f"{outbox.name} has not stopped: its owner ({owner.publisher}) is running.",
                fix="To give it a new identity all the same, stop its publishers first.",
            )
        self._db, self._outbox, self._owner, self._assumed = db, outbox, owner, assumed
        # Kafka is asked as the next owner would ask it: under an identity that has no batch numbers yet.
        outcomes = Outcomes(db.settings, cluster, str(uuid.uuid4()))
        batches = [self._examine(intent, outcomes) for intent in unfinished(outbox.intents.last())]
        self.plan = ResetPlan(outbox.name, owner.stopped, batches, outbox.backlog().events)

    def _examine(self, intent: Intent, outcomes: Outcomes) -> OpenBatch:
        committed, error = None, None
        try:
            committed = intent.state == "committed" or outcomes.was_committed(intent)
        except KafkaUnavailable as failure:
            error = describe(failure)
        if error and self._assumed:
            raise RelayError(
                f"Kafka may know what became of batch {intent.number} of {intent.sender}, but cannot say now: {error}.",
                fix="Run this again in a moment, or without --assume.",
            )
        outcome = self._assumed if committed is None else "published" if committed else "unpublished"
        records: list[dict[str, object]] = [
            {"topic": record.topic, "partition": record.partition, "offset": record.offset}
            for record in intent.records
        ]
        assumed = committed is None and outcome is not None
        return OpenBatch(intent.sender, intent.number, len(intent.ids), records, outcome, assumed, error)

    def execute(self, reason: str | None) -> None:
        db, name, owner = self._db, self._outbox.name, self._owner
        queries = Queries("ops/transactions", schema=db.schema)
        with db.conn.atomic(opening(db.settings.database.timeout)):
            if db.conn.run(queries["lock_owner"], outbox=name).fetchone() != (owner.identity, owner.token):
                raise RelayError(
                    f"{name} was taken over or reset meanwhile. Nothing was changed.", fix="Run this again."
                )
            for batch in self.plan.batches:
                if batch.outcome and not batch.assumed:
                    which = {"outbox": name, "sender": batch.sender, "number": batch.number}
                    db.conn.run(queries["decide"], **which, state=_STATES[batch.outcome])
            self._outbox.intents.reset(_STATES[self._assumed] if self._assumed else None)
            detail = asdict(self.plan) | {"identity": owner.identity, "assume": self._assumed}
            audit.record(db.conn, db.settings.database, "transactions reset", name, reason, detail)
