"""The sinks' handler. It is not idempotent: every call leaves a row."""

TABLES = """
CREATE TABLE effects (id bigserial PRIMARY KEY, event_id text NOT NULL);
CREATE TABLE antidotes (event_id text PRIMARY KEY)
"""


def apply(events, conn):
    for event in events:
        if event.type == "Poison":
            cured = conn.execute("SELECT FROM antidotes WHERE event_id = %s", [event.id]).rowcount
            if not cured:
                raise ValueError("no antidote yet")
    conn.execute("INSERT INTO effects (event_id) SELECT unnest(%s::text[])", [[e.id for e in events]])
