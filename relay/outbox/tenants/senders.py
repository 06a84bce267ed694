"""One thread's way to Kafka, which it uses for one outbox after another."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event

import psycopg

from relay.config import Settings
from relay.errors import RelayError, Unavailable
from relay.outbox.delivery import BatchAborted, Delivery, Ownership, Routes, TransactionalDelivery
from relay.outbox.delivery.term import kafka_name
from relay.outbox.delivery.transactional_producer import TransactionalProducer, TransactionFailed
from relay.outbox.store import Store
from relay.outbox.store.intents import Intent, Intents
from relay.outbox.tenants.links import CommonLink
from relay.outbox.tenants.tenant import Tenant


class SharedTransactionalDelivery(TransactionalDelivery):
    """A sender whose transactional ids are its process's own, so that one producer serves every outbox.

    Terms, tokens, intents and batch numbers stay each outbox's own. An intent names the id that its batch used, so
    any successor can end that transaction. No other publisher uses the id, so starting it fences nobody.
    """

    def __init__(
        self, settings: Settings, routes: Routes, stopping: Event, sender: str, link: CommonLink
    ) -> None:
        self._name, self._link = kafka_name(secrets.token_hex(8), sender), link
        super().__init__(settings, routes, stopping, Ownership(), sender)

    def turn_to(self, ownership: Ownership) -> None:
        self._ownership = ownership

    def start_if_owner(self) -> bool:
        if (term := self._ownership.term) is None:
            return False
        self._term, self._number = term, term.finished()[self._sender]
        try:
            if not self._producer.has_started:
                self._producer.start(self._settings.outbox.produce_timeout)
        except TransactionFailed:
            self._use_id(self._id_in_use + 1)
            raise
        return True

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """The id of a batch in doubt is left to whoever resolves it, who would fence another outbox's batch."""
        try:
            with super().transaction():
                yield
        except BaseException:
            if self._has_intent and not self._is_probing:
                self._use_id(self._id_in_use + 1)
            raise

    def _write_intent(self, intent: Intent) -> bool:
        with self._link.borrow() as conn:
            self._has_intent = True
            return Intents(conn, self._settings, self._outbox).write(intent, self._term.finished())

    def _use_id(self, number: int) -> None:
        self._producer.close()
        self._id_in_use, self._producer = number, self._new_producer(str(number))

    def _new_producer(self, suffix: str) -> TransactionalProducer:
        return TransactionalProducer(
            self._settings, self._stopping, f"{self._name}.{suffix or 0}", lambda: None
        )


class TenantSender:
    """Turns a `Delivery` from one outbox to the next."""

    def __init__(
        self, settings: Settings, routes: Routes, stopping: Event, name: str, link: CommonLink
    ) -> None:
        self.delivery = (
            SharedTransactionalDelivery(settings, routes, stopping, name, link)
            if settings.outbox.transactional
            else Delivery(settings, routes, stopping)
        )
        self._store: Store | None = None

    @contextmanager
    def serving(self, tenant: Tenant, store: Store) -> Iterator[Delivery]:
        """An outbox's usual failures come before or after a round. Any other may have left records in the producer."""
        if store is not self._store:
            if self._store:
                self._store.put_aside()
            self._store = None
            self.delivery.prepare(store)
            self._store = store
        if isinstance(self.delivery, SharedTransactionalDelivery):
            self.delivery.turn_to(tenant.ownership)
        try:
            yield self.delivery
        except Exception as error:
            if not isinstance(error, psycopg.Error | RelayError | Unavailable | BatchAborted):
                self.delivery.close()
            raise
