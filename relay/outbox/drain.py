"""Says when an outbox has been published as far as it can be."""

import time
from collections.abc import Callable
from datetime import datetime

from relay.kafka.cluster import Cluster
from relay.outbox.candidacy import RESET
from relay.outbox.store import RESTART, SEQUENCE_WENT_BACK, Store
from relay.outbox.store.tables import command_for

# How long a drain waits for a topic that may be being created, or for a row's lock.
DRAIN_PATIENCE = 5.0


class DrainCheck:
    """One outbox's. `has_given_up` says whether its retrier's probes keep failing."""

    def __init__(self, cluster: Cluster, has_given_up: Callable[[], bool]) -> None:
        self._cluster, self._has_given_up = cluster, has_given_up
        self._drain_began: datetime | None = None
        self._unchanged_holds: object = None
        self._unchanged_since = 0.0

    def leftovers(self, store: Store) -> list[str] | None:
        """None while there is work that can be done, then a line for each thing that needs attention."""
        store.check_mode()
        if store.sequence_went_back():
            return [f"{store.name}: {SEQUENCE_WENT_BACK}: {command_for(store, RESTART)}"]
        if store.settings.outbox.transactional and (owner := store.intents.owner()) and owner.stopped:
            return [f"{store.name}: {owner.stopped}: {command_for(store, RESET)}"]
        # Among many parked events some retry is always due, so only those due at the start are waited for.
        self._drain_began = self._drain_began or store.now()
        holds = store.holds_once_drained(self._drain_began)
        if holds is None:
            return None
        if any(count.state != "parked" for count in holds):
            try:
                self._cluster.ping()  # an outage is waited out
            except Exception:
                self._unchanged_holds = None
                raise
            if self._unchanged_holds != holds:
                self._unchanged_holds, self._unchanged_since = holds, time.monotonic()
            if time.monotonic() - self._unchanged_since < DRAIN_PATIENCE:
                return None
        if any(count.state == "waiting" for count in holds) and not self._has_given_up():
            return None
        return [
            f"{store.name}: {count} {state} aggregate(s), such as: {error}" for state, count, error in holds
        ]
