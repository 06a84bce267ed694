"""Keeps a retired sink from running. It has no dedup records, so it would apply every event again."""

from relay.config import Settings
from relay.errors import Refusal
from relay.postgres.connection import Connection
from relay.postgres.migrations import schema_of
from relay.postgres.queries import Queries


def retired_sinks(conn: Connection, settings: Settings) -> set[str]:
    queries = Queries("inbox/retired", schema=schema_of(settings.database))
    return {sink for (sink,) in conn.run(queries["retired"])}


def refuse_if_retired(conn: Connection, settings: Settings, sink: str) -> None:
    if sink in retired_sinks(conn, settings):
        raise Refusal(
            f"Sink {sink} was retired, and has forgotten which events it applied.",
            fix="Remove it from the settings. To use the name for a new sink, first run "
            f"`relay offsets reset {sink} --to-earliest --execute` (or --to-latest, --to-datetime).",
        )
