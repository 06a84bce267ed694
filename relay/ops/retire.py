"""Removes all that the relay keeps of a stopped sink: in its database, and its consumer group."""

from dataclasses import asdict, dataclass

from confluent_kafka import KafkaError
from psycopg import sql

from relay.errors import RelayError
from relay.inbox.apply.table import sink_queries
from relay.inbox.consumer.offsets import MARK
from relay.kafka.clients import explain
from relay.kafka.cluster import Cluster
from relay.maintenance.database import KnownSink
from relay.ops.database import RelayDatabase
from relay.ops.offsets import BULK_TIMEOUT, sink_is_running
from relay.postgres import audit
from relay.postgres.connection import opening
from relay.postgres.queries import Queries


@dataclass(frozen=True)
class SinkContents:
    """What a database keeps of a sink. The fields are keys of the JSON output and of the audit row."""

    offsets: int
    patterns: int
    dedup_records: int
    unprocessed: int  # those of them that store an event which the application has not processed
    set_aside: int  # parked, held, waiting and queued events

    @property
    def unapplied(self) -> int:
        return self.unprocessed + self.set_aside


class Retirement:
    """The removal of one sink.

    The constructor changes nothing, and raises RelayError if the sink is unknown or may be running.
    """

    def __init__(self, db: RelayDatabase, cluster: Cluster, name: str, *, keep_group: bool) -> None:
        self._db, self._cluster, self._name = db, cluster, name
        self._queries = Queries(
            "ops/retire", schema=db.schema, sink=sql.Literal(name), table=db.inbox.identifier
        )
        sinks = db.sinks()
        if not (sink := sinks.pop(name, None)):
            raise RelayError(f"Sink {name} is retired already.")
        self.contents = self._count()
        if not any(asdict(self.contents).values()):
            raise RelayError(
                f"{db.name} has nothing of a sink {name}.", fix=f"Known here: {', '.join(sinks) or 'none'}."
            )
        self.group = sink.group
        described, offsets = cluster.ask_coordinator("describe_with_offsets", groups=[self.group])
        if members := described[self.group]["members"]:
            raise sink_is_running(name, self.group, f"{members} member(s)")
        commits = [(topic, mark) for topic, _, offset, mark in offsets[self.group] if offset >= 0]
        # The group's offsets may have expired, or it may be the wrong group.
        self.is_group_unproven = bool(sink.offsets) and not any(mark == MARK for _, mark in commits)
        if self.is_group_unproven:
            _require_named_group(sink)
        # Why the group is not deleted, if it is not.
        self.group_kept: str | None = None
        its_topics = {topic for topic, _ in sink.offsets}
        if keep_group:
            self.group_kept = "--keep-group was given"
        elif sharers := [other.name for other in sinks.values() if other.group == self.group]:
            self.group_kept = f"sink {sharers[0]} uses it too"
        elif foreign := sorted(t for t, _ in commits if t not in its_topics and not sink.reads(t)):
            self.group_kept = f"it has offsets in {foreign[0]}, which the sink does not read"

    def _count(self) -> SinkContents:
        return SinkContents(*self._db.conn.run(self._queries["contents"]).fetchall()[0])

    def execute(self, *, discard: bool, reason: str | None) -> None:
        """One transaction, which commits only once Kafka has deleted the group. Kafka refuses if it has a member."""
        db, conn = self._db, self._db.conn
        with conn.atomic(opening(BULK_TIMEOUT, idle=60, lock=db.settings.database.timeout * 0.8)):
            conn.run(sink_queries(db.settings, self._name)["take_positioning_turn"])
            offsets = Queries("ops/offsets", schema=db.schema, sink=sql.Literal(self._name))
            conn.run(offsets["lock"])
            conn.run(self._queries["lock_holds"])
            self.contents = self._count()
            if self.contents.unapplied and not discard:
                raise RelayError(
                    f"Sink {self._name} has {self.contents.unapplied:,} event(s) that have not taken effect.",
                    fix="Let it finish them, or add --discard to delete them with it.",
                )
            conn.run(self._queries["remove"])
            detail = {**asdict(self.contents), "group": self.group, "group_deleted": not self.group_kept}
            audit.record(conn, db.settings.database, "retire", self._name, reason, detail)
            if not self.group_kept:
                self._delete_group()

    def _delete_group(self) -> None:
        for code, text in self._cluster.ask_coordinator("delete", group=self.group):
            if code == KafkaError.NON_EMPTY_GROUP:
                raise sink_is_running(self._name, self.group, "a member")
            if code != KafkaError.GROUP_ID_NOT_FOUND:
                raise RelayError(
                    f"Kafka would not delete group {self.group}: {explain(KafkaError(code, text))}. "
                    "Nothing was removed.",
                    fix="Get the right to delete it, or add --keep-group.",
                )


def _require_named_group(sink: KnownSink) -> None:
    """Without the sink's settings its group is a guess, and an empty group of that name proves nothing."""
    if not (sink.settings.topics or sink.settings.group or sink.patterns):
        raise RelayError(
            f"Group {sink.group} has no offsets of a sink, so sink {sink.name} may be running in another group.",
            fix="Give its settings with --config, or name its group with --group.",
        )
