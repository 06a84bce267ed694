"""Makes published rows pending again, so that a publisher sends them once more.

Each lane is one transaction under the lane's lock. An aggregate's rows therefore turn pending together, and
leave in outbox order, before any later event that is still unpublished.
"""

import json
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import groupby, islice
from operator import attrgetter
from typing import TypeVar

from relay.errors import RelayError
from relay.ops.database import RelayDatabase
from relay.ops.sink_lookup import find_in_sink
from relay.ops.unreachable import Unreachable, noting_unreachable
from relay.outbox.batch import NO_ORDER
from relay.outbox.store.history import History, PublishedRow, Selection
from relay.postgres import audit
from relay.postgres.connection import opening

T = TypeVar("T")

BATCH = 2000
_SAMPLE = 10


@dataclass
class Plan:
    """What a replay would send again. Its fields are keys of `relay replay --json`."""

    outbox: str
    events: int = 0
    topics: dict[str, int] = field(default_factory=dict)
    sample: list[dict[str, object]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    unreached: list[Unreachable] = field(default_factory=list)


def require_found(unfound: set[str]) -> None:
    if unfound:
        raise RelayError(
            f"Not among the published rows that were chosen: {', '.join(sorted(unfound))}.",
            fix="`relay trace ID` shows where an event is.",
        )


def require_in_one_outbox(ids: Sequence[str], plans: Mapping["Replay", Plan]) -> None:
    """Outboxes that number their events have the same ids."""
    for id in ids:
        if (outboxes := [plan.outbox for work, plan in plans.items() if id not in work.unfound])[1:]:
            raise RelayError(
                f"{len(outboxes):,} outboxes have an event {id}, such as {outboxes[0]} and {outboxes[1]}.",
                fix="Choose one with --outbox.",
            )


class Replay:
    """Plans and runs the replay of a selection of rows.

    The rows are listed once, into a file, so that memory stays bounded and no snapshot stays open.
    """

    def __init__(self, db: RelayDatabase, selection: Selection) -> None:
        if (outbox := db.outbox) is None:
            raise RelayError(f"These settings describe no outbox in {db.name}.", fix="Use the publisher's.")
        if not outbox.keeps_published_rows:
            raise RelayError(
                'With outbox.after_publish = "delete", published rows are gone.',
                fix="To have a sink read them from Kafka again, use `relay offsets reset`.",
            )
        if (selection.since or selection.until) and "created_at" not in outbox.mapping.columns:
            raise RelayError(f"{outbox.name} has no time to choose by.", fix="Set outbox.columns.created_at.")
        self.db, self._outbox, self._selection = db, outbox, selection
        self._history, self.unfound = History(outbox), set(selection.ids)
        self._file = tempfile.TemporaryFile("w+")  # noqa: SIM115

    def close(self) -> None:
        self._file.close()

    def plan(self, databases: Sequence[RelayDatabase]) -> Plan:
        """Lists the rows, and warns of each sink that may have pruned their ids and would apply them again."""
        plan = Plan(self._outbox.name)
        unfound, unordered = set(self._selection.ids), 0
        for row in self._history.published(self._selection):
            unfound.discard(row.event_id or "")
            if row.order == NO_ORDER:
                unordered += 1
                continue
            plan.events += 1
            plan.topics[row.topic] = plan.topics.get(row.topic, 0) + 1
            if len(plan.sample) < _SAMPLE:
                shown = {
                    name: getattr(row, name) for name in ("event_id", "topic", "aggregate_id", "event_type")
                }
                plan.sample.append({"sequence": row.order, **shown})
            print(json.dumps(row), file=self._file)
        self.unfound = unfound
        if not self.db.settings.outbox.tables:  # or another outbox may have them
            require_found(unfound)
        if unordered:
            plan.warnings.append(f"{unordered:,} row(s) have no order value, and are left out.")
        for db in databases:
            with noting_unreachable(db.name, plan.unreached):
                plan.warnings += self._forgotten(db, plan)
        return plan

    def _forgotten(self, db: RelayDatabase, plan: Plan) -> Iterator[str]:
        for sink in db.sinks().values():
            topics = set(filter(sink.reads, plan.topics))
            if topics and any(at.pruned_below for (topic, _), at in sink.offsets.items() if topic in topics):
                rows = (
                    r for r in self._listed() if r.topic in topics and r.event_id and sink.wants(r.event_type)
                )
                unknown = sum(
                    len(batch) - len(find_in_sink(db, sink.name, [row.event_id or "" for row in batch]))
                    for batch in _batches(rows)
                )
                if unknown:
                    yield (
                        f"Sink {sink.name} in {db.name} has pruned dedup records, and has none for {unknown:,} "
                        "of these events. It will apply them, perhaps for the second time."
                    )
                    continue
            if topics and sink.settings.retention:
                yield (
                    f"Sink {sink.name} in {db.name} has a retention. If it prunes one of these ids before the "
                    "repeat reaches Kafka, it applies that event again."
                )

    def execute(self, plan: Plan, reason: str | None, advance: Callable[[int], None]) -> int:
        """Returns the rows made pending. One that changed since `plan` is left alone."""
        conn, outbox, database = self.db.conn, self._outbox, self.db.settings.database
        # A lane is free again within one batch, unless its holder is frozen.
        begin = opening(database.timeout, lock=database.timeout * 0.8, index_plans=True)
        detail = {"selection": asdict(self._selection), "events": plan.events, "topics": plan.topics}
        done = 0

        def reported(rows: Iterator[PublishedRow]) -> Iterator[list[PublishedRow]]:
            for batch in _batches(rows):
                yield batch
                advance(len(batch))

        for number, (lane, rows) in enumerate(groupby(self._listed(), attrgetter("lane"))):
            with conn.atomic(begin):
                done += self._history.make_pending(lane, reported(rows))
                if number == 0:
                    storable = json.loads(json.dumps(detail, default=str))
                    audit.record(conn, database, "replay", outbox.name, reason, storable)
        return done

    def _listed(self) -> Iterator[PublishedRow]:
        self._file.seek(0)
        return (PublishedRow(*json.loads(line)) for line in self._file)


def _batches(items: Iterator[T]) -> Iterator[list[T]]:
    while batch := list(islice(items, BATCH)):
        yield batch
