"""The database's record of sinks' topic patterns. It tells a new topic from one that was there at the first start."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

import psycopg
from psycopg.types.json import Jsonb

from relay.config import Settings
from relay.config.patterns import matches, patterns_in, selects
from relay.errors import ConfigError
from relay.errors.text import describe
from relay.kafka.cluster import TopicInfo
from relay.postgres.connection import Connection, opening
from relay.postgres.migrations import schema_of
from relay.postgres.queries import Queries


class PatternRow(NamedTuple):
    """A pattern that a sink has started with, as in the sink_patterns table."""

    pattern: str
    first_topics: dict[str, str]  # each name and id
    group: str
    in_use: bool


def _queries(settings: Settings) -> Queries:
    return Queries("inbox/patterns", schema=schema_of(settings.database))


def read_patterns(conn: Connection, settings: Settings) -> defaultdict[str, list[PatternRow]]:
    """Each sink's rows."""
    rows = defaultdict(list)
    for sink, *row in conn.run(_queries(settings)["all"]):
        rows[sink].append(PatternRow(*row))
    return rows


def record_patterns(
    conn: Connection, settings: Settings, sink: str, first_topics: Callable[[], Mapping[str, TopicInfo]]
) -> list[PatternRow]:
    """Notes a starting sink's patterns, and which of `first_topics` each new one matches.

    Returns all that the sink has ever had. One that never had a pattern writes nothing, and needs no right to.
    """
    queries, rows = _queries(settings), read_patterns(conn, settings)[sink]
    patterns, own = patterns_in(settings.sinks[sink].topics), {"sink": sink, "group": settings.group_of(sink)}
    if {(row.pattern, row.group) for row in rows if row.in_use} == {(p, own["group"]) for p in patterns}:
        return rows
    new = sorted(set(patterns) - {row.pattern for row in rows})
    topics = first_topics() if new else {}
    try:
        with conn.atomic(opening(settings.database.timeout)):
            for pattern in new:
                first = {name: info.id for name, info in topics.items() if matches(pattern, name)}
                conn.run(queries["add"], **own, pattern=pattern, first_topics=Jsonb(first))
            conn.run(queries["use"], **own, patterns=patterns)
    except psycopg.errors.InsufficientPrivilege as error:
        raise ConfigError(
            f"Sink {sink}: {describe(error)}.", see_doctor="`relay doctor` prints the GRANTs."
        ) from None
    return read_patterns(conn, settings)[sink]


def is_new_topic(rows: Iterable[PatternRow], topic: str, topic_id: str) -> bool:
    """Whether the topic came after the sink first started with a pattern that matches it.

    Patterns that are no longer in use count too, so that editing one while the sink is down skips nothing.
    """
    return any(matches(row.pattern, topic) and row.first_topics.get(topic) != topic_id for row in rows)


def known_entries(rows: Iterable[PatternRow], with_offsets: Collection[str]) -> list[str]:
    """The `topics` of a sink whose settings are not at hand: its patterns, and its other topics that have offsets."""
    patterns = [row.pattern for row in rows if row.in_use]
    return [*patterns, *sorted({topic for topic in with_offsets if not selects(patterns, topic)})]
