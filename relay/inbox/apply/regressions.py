"""`check_order`: finds events that arrive after a later event of their aggregate."""

from typing import Any

from relay.inbox.consumer.records import Received, aggregate_digest
from relay.postgres.arrays import byteas, integers
from relay.postgres.connection import Connection
from relay.postgres.queries import Queries


def find_regressions(
    conn: Connection, queries: Queries, events: list[Received]
) -> list[tuple[Received, int]]:
    """The events whose sequence is below one already applied, each with that one."""
    ordered = [(e, key, n) for e in events if (key := aggregate_digest(e)) and (n := e.sequence) is not None]
    tops: dict[bytes, int] = {}
    for _, key, sequence in ordered:
        tops[key] = max(sequence, tops.get(key, sequence))
    query = queries["advance_sequences"]
    highest: dict[bytes, Any] = dict(
        conn.run(query, aggregates=byteas(list(tops)), sequences=integers(tops.values()))
    )
    found = []
    for event, key, sequence in ordered:
        if highest[key] is not None and sequence < highest[key]:
            found.append((event, highest[key]))
        else:
            highest[key] = sequence
    return found
