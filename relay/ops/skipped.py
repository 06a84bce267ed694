"""Reports the records that a sink skipped because its group's offset was moved forward."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from relay.config.patterns import selects
from relay.inbox.consumer.jumps import Jumps, back_arguments
from relay.ops.database import RelayDatabase


@dataclass
class Skipped:
    """The records that a sink skipped in one partition."""

    topic: str
    partition: int
    first_offset: int
    records: int


def read_skipped(db: RelayDatabase, sink: str, topics: Collection[str]) -> list[Skipped]:
    jumps = Jumps(db.settings, sink).read(db.conn)
    return [Skipped(*p, jump.first, jump.records) for p, jump in jumps.items() if selects(topics, p[0])]


def explain_skipped(db: RelayDatabase, sink: str, skipped: list[Skipped]) -> Iterator[tuple[str, str]]:
    """For each partition, why it needs attention and the command that goes back."""
    for part in skipped:
        why = (
            f"the group's offset jumped over {part.records:,} record(s) in partition {part.partition} of "
            f"{part.topic}, which were never applied. Stop the sink and go back, or accept that with --shift-by 0 "
            "in place of --to-offset"
        )
        yield why, db.command(*back_arguments(sink, (part.topic, part.partition), part.first_offset))
