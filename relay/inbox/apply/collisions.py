"""Tells a repeat from a new event with a known id, as when a restored source issues the same ids again."""

import re
from zlib import crc32

from relay.inbox.consumer.records import Received
from relay.postgres.arrays import texts
from relay.postgres.connection import Connection
from relay.postgres.queries import Queries

ID_COLLISION = (
    "an earlier event had this id and other content. If this one is new, retry it: it is applied under the "
    "longer id shown here. If it is a repeat, discard it"
)

# A fingerprint is three checksums of this many bits.
_BITS = 21
_MASK = (1 << _BITS) - 1
_SUFFIX = re.compile(r"~[0-9a-f]{16}")


def fingerprint(event: Received) -> int:
    """Checksums of the event as the sink reads it, of the record as it was sent, and of its time, or 0 without one.

    A repeat keeps the first if the publisher's format changes, and the second if the sink's settings do.
    """
    value = crc32(event.value or b"")
    payload = value if event.raw is event.value else crc32(event.raw or b"")
    as_read = crc32(f"{event.aggregate_id}\0{event.type}".encode(), payload)
    as_sent = crc32(f"\0{event.headers.get('eventType')}".encode(), crc32(event.key or b"", value))
    time = event.headers.get("occurredAt")
    return (
        (as_read & _MASK) << 2 * _BITS
        | (as_sent & _MASK) << _BITS
        | (crc32(time.encode()) & _MASK if time else 0)
    )


def find_collisions(conn: Connection, queries: Queries, events: list[Received]) -> list[Received]:
    """The events whose id is that of another event: an applied one, one set aside, or an earlier one of these."""
    rows = conn.run(queries["fingerprints"], ids=texts(list({event.id for event in events})))
    firsts = {id: rest for id, *rest in rows}
    return [
        event
        for event in events
        if _differs(event, *firsts.setdefault(event.id, [fingerprint(event), None, None]))
    ]


def _differs(event: Received, first: int | None, aggregate_id: str | None, event_type: str | None) -> bool:
    if first is None:  # it was stored by a release that kept no fingerprint, or its payload was corrected
        pairs = ((aggregate_id, event.aggregate_id), (event_type, event.type))
        return any(old and new and old[:1024] != new[:1024] for old, new in pairs)
    own = fingerprint(event)
    changed = own ^ first
    # Another publisher, such as Debezium, may have sent the same row without a time.
    other_time = own & _MASK and first & _MASK and changed & _MASK
    return bool(other_time or (changed >> 2 * _BITS and changed >> _BITS & _MASK))


def rename(event: Received) -> None:
    """Gives a colliding event a new id, made from its record so that a repeat of it gets the same one."""
    event.id += f"~{fingerprint(event) % 2 ** (2 * _BITS):016x}"
    event.problem = event.problem or ID_COLLISION


def was_renamed(event: Received, stored_id: str) -> bool:
    return stored_id.startswith(event.id) and bool(_SUFFIX.fullmatch(stored_id, len(event.id)))
