"""Records that a sink skipped because its group's offset was moved forward, noted until an operator decides."""

from typing import NamedTuple

from psycopg import sql
from psycopg.types.json import Jsonb

from relay.config import Settings
from relay.kafka.cluster import Partition
from relay.postgres import audit
from relay.postgres.connection import Connection
from relay.postgres.migrations import schema_of
from relay.postgres.queries import Queries


class Jump(NamedTuple):
    """What was skipped in one partition, as pairs of a first and an end offset, in order."""

    ranges: list[list[int]]

    @property
    def first(self) -> int:
        return self.ranges[0][0]

    @property
    def records(self) -> int:
        return sum(end - first for first, end in self.ranges)


class Jumps:
    """Reads and writes one sink's skipped ranges. A caller that writes must hold the sink's positioning lock."""

    def __init__(self, settings: Settings, sink: str) -> None:
        self._group = settings.group_of(sink)
        self._queries = Queries(
            "inbox/positioning", schema=schema_of(settings.database), sink=sql.Literal(sink)
        )

    def read(self, conn: Connection) -> dict[Partition, Jump]:
        return {(topic, number): Jump(ranges) for topic, number, ranges in conn.run(self._queries["jumps"])}

    def record(self, conn: Connection, partition: Partition, old: int, new: int) -> Jump:
        """Notes a move of the offset. A move forward adds a range and is audited; a move back trims the ranges."""
        before = self.read(conn).get(partition, Jump([])).ranges
        ranges = [[first, min(end, new)] for first, end in before if first < new]
        topic, number = partition
        if new > old:
            ranges.append([old, new])
            where = {"group": self._group, "topic": topic, "partition": number}
            detail = Jsonb({**where, "from": old, "to": new, "skipped": new - old})
            conn.run(self._queries["audit_jump"], actor=audit.actor(), detail=detail)
        conn.run(self._queries["set_skipped"], topic=topic, partition=number, skipped=ranges or None)
        return Jump(ranges)

    def forget(self, conn: Connection, partition: Partition) -> None:
        conn.run(self._queries["set_skipped"], topic=partition[0], partition=partition[1], skipped=None)


def back_arguments(sink: str, partition: Partition, first: int) -> list[str]:
    """The arguments of the command that rewinds to the skipped records. It names an offset, as the sink moves on."""
    return [*_reset_of(sink, partition), "--to-offset", str(first)]


def accept_arguments(sink: str, partition: Partition) -> list[str]:
    """The arguments of the command that accepts the skip."""
    return [*_reset_of(sink, partition), "--shift-by", "0"]


def _reset_of(sink: str, partition: Partition) -> list[str]:
    return ["offsets", "reset", sink, "--topic", partition[0], "--partition", str(partition[1])]
