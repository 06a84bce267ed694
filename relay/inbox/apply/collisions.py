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

_TIME_BITS = 31
_TIME_MASK = 2**_TIME_BITS - 1
_SUFFIX = re.compile(r"~[0-9a-f]{16}")


def fingerprint(event: Received) -> int:
    """A checksum of the aggregate, type and value, followed by one of the time, or by 0 if there is none."""
    content = crc32(event.raw or b"", crc32(f"{event.aggregate_id}\0{event.type}".encode()))
    time = event.headers.get("occurredAt")
    return content << _TIME_BITS | (crc32(time.encode()) & _TIME_MASK if time else 0)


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
    # Another publisher, such as Debezium, may have sent the same row without a time.
    both_timed = own & _TIME_MASK and first & _TIME_MASK
    return own != first if both_timed else own >> _TIME_BITS != first >> _TIME_BITS


def rename(event: Received) -> None:
    """Gives a colliding event a new id, made from its content so that a repeat of it gets the same one."""
    event.id += f"~{fingerprint(event):016x}"
    event.problem = event.problem or ID_COLLISION


def was_renamed(event: Received, stored_id: str) -> bool:
    return stored_id.startswith(event.id) and bool(_SUFFIX.fullmatch(stored_id, len(event.id)))
