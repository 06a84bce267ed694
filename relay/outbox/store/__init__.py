"""Which rows of an outbox are unpublished. Nothing outside this package knows the outbox's SQL."""

from relay.outbox.store.base import LIGHT_BYTES, Backlog, Store
from relay.outbox.store.cursor import RESTART, SEQUENCE_WENT_BACK
from relay.outbox.store.opening import StoreLink, StoreSource, open_store, store_for, worker_count
from relay.outbox.store.rows import Unreadable
from relay.outbox.store.settlement import SettlementHealth

__all__ = [
    "LIGHT_BYTES",
    "RESTART",
    "SEQUENCE_WENT_BACK",
    "Backlog",
    "SettlementHealth",
    "Store",
    "StoreLink",
    "StoreSource",
    "Unreadable",
    "open_store",
    "store_for",
    "worker_count",
]
