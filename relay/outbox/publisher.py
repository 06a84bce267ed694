"""The publisher's step: claim, send, settle."""

import sys
from collections.abc import Callable
from functools import partial

from relay.config import OutboxSettings
from relay.outbox.batch import Batch
from relay.outbox.delivery import BatchAborted, Delivery, UnknownTopics
from relay.outbox.pacing import BatchSize, Pace
from relay.outbox.report import report
from relay.outbox.store import Store, StoreLink, Unreadable
from relay.postgres.connection import SESSION
from relay.postgres.pipeline import Statement

# How many times a batch is rolled back to fetch new topics' metadata or schemas. Then it goes without those.
_METADATA_FETCHES = 4
_STANDBY_POLL = 0.05


def publish_batch(
    store: Store,
    delivery: Delivery,
    claim: Callable[[], Batch | None],
    *,
    probe_timeout: float | None = None,
    leave_unknown_topics: bool = False,
) -> Batch | None:
    """One transaction, for a worker or for the retrier. Returns None if `claim`, which begins it, found nothing.

    Raises UnknownTopics, having sent nothing, if metadata must be fetched first. May raise BatchAborted.
    """
    with delivery.transaction(), store.conn.atomic(None):
        batch = claim()
        if batch is None:
            return None
        delivery.route(store.conn, batch, is_probe=bool(probe_timeout), leave_unknown=leave_unknown_topics)
        store.screen(batch)
        with store.reading_ahead(batch, delivery.encode_ahead) as meanwhile:
            delivery.send(batch, probe_timeout, meanwhile)
        store.settle(batch)
        delivery.commit(store, batch)
    report(store, batch)
    delivery.committed(batch)
    store.committed(batch)
    return batch


def publish_next(
    store: Store, delivery: Delivery, size: BatchSize, most_rows: int = sys.maxsize
) -> Batch | None:
    """A worker's batch. It starts again after learning about its topics, or with fewer rows after a failed read."""
    fetches = 0
    while True:
        claim = partial(store.claim, min(size.rows, most_rows), delivery.pins_query())
        try:
            return publish_batch(store, delivery, claim, leave_unknown_topics=fetches == _METADATA_FETCHES)
        except UnknownTopics as unknown:
            delivery.fetch_metadata(store.conn, unknown.topics)
            fetches += 1
        except Unreadable as error:
            if size.rows == 1:
                raise error.cause from None  # the claim itself failed, so no row can be blamed
            size.narrow(to_one=error.timed_out)  # a timeout is too slow to meet at every size


class Publisher:
    """One worker's loop. Workers after the first are spares, which poll only when the first is behind."""

    def __init__(
        self, number: int, settings: OutboxSettings, link: StoreLink, delivery: Delivery, pace: Pace
    ) -> None:
        self.name, self._is_spare = f"publisher-{number}", number > 1
        self.link, self._delivery, self._pace = link, delivery, pace
        self._size = BatchSize(settings)
        self._snapshot: bytes | None = None
        self._recovering = True

    def step(self) -> float:
        """Publishes one batch, and returns the seconds to wait.

        The supervisor takes a normal return as recovery, so after a failure this returns only once both servers
        have answered.
        """
        store, was_recovering = self.link.open(), self._recovering
        if was_recovering:
            self._delivery.ping()  # no transaction is opened while Kafka is unreachable
            self._recovering, self._snapshot = False, None
        if not self._delivery.start_if_owner():
            self._snapshot = None
            return _STANDBY_POLL
        if not was_recovering and (wait := self._pace.until_next_poll(self._is_spare)):
            return wait
        try:
            is_unchanged = self._pace.idle and self._nothing_has_committed(store)
            batch = None if is_unchanged else publish_next(store, self._delivery, self._size)
        except BatchAborted:
            self._size.narrow(to_one=False)  # leaves less time for a row to change
            self._snapshot = None
            return _STANDBY_POLL
        if batch is None:
            self._pace.found_nothing()
            return self._pace.until_next_poll(self._is_spare)
        self._pace.worked(backlog=batch.is_full)
        self._size.follow(batch)
        self._recovering = bool(batch.unavailable)
        return 0

    def _nothing_has_committed(self, store: Store) -> bool:
        """Whether no transaction has ended since just before the last poll. If so, no row can have become ready."""
        before = self._snapshot
        [[(self._snapshot,)]] = store.conn.pipelined.run(Statement(SESSION["snapshot"]))
        return bool(before == self._snapshot)

    def recover(self) -> None:
        self._recovering = True
        self.link.close()
        self._delivery.close()

    close = recover
