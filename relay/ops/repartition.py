"""Moves a topic's pin without letting a key's new events be read before its old ones.

1. Grow the topic, and wait for its running groups to take up the new partitions. Events still flow.
2. Commit a pause. Publishers read it under their lanes' locks, so once each lane has been free, none is
   sending to the topic, and its end offsets cover every event that was settled under the old pin.
3. Wait for every group to read the committed records below those offsets, renewing the pause.
4. Switch, under all the lanes' locks, and only if the pause never lapsed.
"""

import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import TypeVar

import psycopg
from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import AdminClient, NewPartitions

from relay.config import Settings
from relay.errors import KafkaUnavailable, RelayError
from relay.inbox.consumer.patterns import SinkPatterns
from relay.kafka.clients import explain
from relay.kafka.cluster import Cluster, Partition, TopicInfo, partitions_of
from relay.kafka.groups import GroupProgress, group_names, read_groups
from relay.kafka.lag import Lag
from relay.ops.topics import describe_topics, pattern_groups
from relay.outbox.delivery.routes import Routes
from relay.postgres import audit
from relay.postgres.connection import Connection, opening
from relay.postgres.migrations import schema_of
from relay.postgres.queries import Queries

T = TypeVar("T")

# How long a pause outlives a command that dies. Longer than any one request between two renewals.
LEASE = 12.0
_RENEWAL_INTERVAL = 1.0
_POLL = 0.25
_NOTE_INTERVAL = 5.0
_FOREIGN_PREFIXES = ("_schemas", "_confluent")
_STREAMS_SUFFIXES = ("-changelog", "-repartition")


class _NotYet(Exception):
    """A step must be tried again later. The message completes the phrase "waiting for"."""


class Repartition:
    """One move of a topic's pin.

    The constructor changes nothing, and raises RelayError if the topic cannot be repartitioned.
    """

    def __init__(
        self,
        conn: Connection,
        settings: Settings,
        cluster: Cluster,
        topic: str,
        to: int | None,
        ignored: Collection[str],
        sinks: Collection[SinkPatterns] = (),
    ) -> None:
        self._conn, self._settings, self._cluster = conn, settings, cluster
        self._topic, self._ignored, self._sinks = topic, ignored, sinks
        self._routes = Routes(settings, cluster)
        self._queries = Queries("outbox/pins", schema=schema_of(settings.database))
        self._begin = opening(settings.database.timeout, lock=1)
        self._paused_until: datetime | None = None
        self._renewed = 0.0
        self._cancelled = False
        if not self._routes.pinned:
            raise RelayError(
                'outbox.partitions is "follow", so publishers would not pause.',
                setting="outbox.partitions",
                fix='Set it to "pinned" first.',
            )
        internal = RelayError(f"{topic} is an internal topic, whose owner relies on where its keys are.")
        if topic.startswith("__"):
            raise internal
        [self.state] = describe_topics(conn, settings, cluster, [topic], sinks)
        if not self.state.pinned and (
            topic.startswith(_FOREIGN_PREFIXES) or topic.endswith(_STREAMS_SUFFIXES)
        ):
            raise internal
        if not self.state.partitions:
            raise RelayError(
                f"Cannot repartition: {self.state.error}.", fix="`relay topic show` lists the pins."
            )
        self.target = to or self.state.partitions
        self.grows = self.target > self.state.partitions

    def run(self, timeout: float, note: Callable[[str], None]) -> None:
        """Moves the pin, and tells `note` what it is waiting for. If it raises, the pin is unchanged."""
        self._deadline, self._note = time.monotonic() + timeout, note
        # Pinned before it grows, or a first publish in between would move the keys of earlier producers.
        before = self._routes.pins(self._conn, [self._topic])
        self._routes.pin(self._conn, self._cluster.describe([self._topic]), before)
        info = self._wait(self._grown)
        expected = pattern_groups(self._sinks, self._topic, info.id)
        self._wait_for_groups(lambda _: 0, expected)
        self._pause()
        try:
            paused_at = time.monotonic()
            for outbox, lane in self._conn.run(self._queries["busy_lanes"]).fetchall():
                self._wait(partial(self._wait_for_lane, outbox, lane))
            partitions = partitions_of({self._topic: info})
            ends = self._wait(lambda: self._cluster.end_offsets(partitions, committed=False))
            starts = self._wait(lambda: self._cluster.start_offsets(partitions))
            groups = self._wait_for_groups(
                partial(self._behind, Lag(self._settings, starts, ends), ends), expected
            )
            detail = {
                "to": self.target,
                "end_offsets": [ends[partition] for partition in partitions],
                "groups": groups,
                "ignored_groups": sorted(self._ignored),
                "paused_seconds": round(time.monotonic() - paused_at, 1),
            }
            self._wait(lambda: self._switch(info, detail))
        finally:
            with suppress(psycopg.Error):  # the pause then ends by itself
                self._conn.run(self._queries["resume"], topic=self._topic, until=self._paused_until)

    def cancel(self) -> None:
        """Makes `run` stop at its next wait.

        A signal handler calls this instead of raising, which could leave the connection unable to end the pause.
        """
        self._cancelled = True

    def _wait(self, attempt: Callable[[], T]) -> T:
        next_note = time.monotonic() + 1
        while True:
            if self._cancelled:
                raise RelayError("Interrupted. The pin is unchanged, and events flow as before.")
            self._renew()
            try:
                return attempt()
            except _NotYet as reason:
                awaited = str(reason)
            except KafkaUnavailable as error:
                awaited = f"an answer ({error})"
            except psycopg.errors.LockNotAvailable:
                awaited = "a publisher to finish its batch"
            if time.monotonic() >= self._deadline:
                raise RelayError(
                    f"Timed out waiting for {awaited}. The pin is unchanged, and events flow as before.",
                    fix="Run it again with a longer --timeout, or with --ignore-group NAME for a group "
                    "that needs no order.",
                )
            if time.monotonic() >= next_note:
                next_note = time.monotonic() + _NOTE_INTERVAL
                self._note(f"Waiting for {awaited}.")
            time.sleep(_POLL)

    def _grown(self) -> TopicInfo:
        info = self._cluster.describe([self._topic])[self._topic]
        if info.error:
            raise RelayError(f"Cannot repartition: {info.error}.")
        if info.partitions < self.target:
            self._cluster.ask(self._add_partitions)
            raise _NotYet("the new partitions")
        return info

    def _add_partitions(self, admin: AdminClient) -> None:
        wanted = [NewPartitions(self._topic, self.target)]
        try:
            self._cluster.answer(
                admin.create_partitions(wanted, request_timeout=self._cluster.timeout)[self._topic]
            )
        except KafkaException as failure:
            error = failure.args[0]
            if error.code() < 0 or error.code() in (KafkaError.REQUEST_TIMED_OUT, KafkaError.NOT_CONTROLLER):
                raise
            if error.code() != KafkaError.INVALID_PARTITIONS:  # it has them, and not every broker knows yet
                raise RelayError(
                    f"Kafka would not grow {self._topic}: {explain(error)}.",
                    fix=f"Have it grown to {self.target} partitions with Kafka's tools, then run this again.",
                ) from None

    def _behind(self, lag: Lag, ends: Mapping[Partition, int], reader: GroupProgress) -> int:
        """The group's lag. An open transaction below the ends may yet commit records that the group must read."""
        self._renew()
        unread = {p: offset for p, offset in reader.offsets_in(ends).items() if offset < ends[p]}
        for partition, stable in sorted(self._cluster.end_offsets(unread).items()):
            if stable < ends[partition]:
                raise _NotYet(f"an open transaction in partition {partition[1]} to end")
        return sum(lag.of(unread).values())

    def _wait_for_groups(self, behind: Callable[[GroupProgress], int], expected: set[str]) -> list[str]:
        """Waits until every group is ready, the `expected` included, and returns their names.

        It polls only the groups that were not ready, and then checks all of them once more.
        """
        unready: dict[str, str] = {}

        def look_at(groups: list[str]) -> list[str]:
            unready.clear()
            readers: list[GroupProgress] = []
            for some in read_groups(self._cluster, groups, [self._topic], {self._topic: expected}):
                self._renew()
                readers += [reader for _, reader in some]
            for reader in readers:
                if lag := behind(reader):
                    stopped = "" if reader.members else " (it has no members)"
                    unready[reader.group] = f"to read {lag:,} more record(s){stopped}"
                elif not reader.has_taken_up(self.target):
                    unready[reader.group] = "to take up the new partitions"
            if unready:
                raise _NotYet(", ".join(f"group {group} {what}" for group, what in unready.items()))
            return [reader.group for reader in readers]

        def attempt() -> list[str]:
            look_at(list(unready))
            return look_at(sorted({*group_names(self._cluster), *expected} - {*self._ignored}))

        return self._wait(attempt)

    def _pause(self) -> None:
        self._paused_until = self._conn.value(self._queries["pause"], topic=self._topic, lease=LEASE)
        self._renewed = time.monotonic()
        if self._paused_until is None:
            raise RelayError(
                f"Another repartition has paused {self._topic}.",
                fix=f"If it has died, its pause ends within {LEASE:g} s.",
            )
        self._note(f"Paused {self._topic}. Its events wait in the outbox.")

    def _renew(self) -> None:
        old = self._paused_until
        if old is None or time.monotonic() - self._renewed < _RENEWAL_INTERVAL:
            return
        self._renewed = time.monotonic()
        self._paused_until = self._conn.value(
            self._queries["renew"], topic=self._topic, lease=LEASE, until=old
        )
        # Asked after the commit, which is when publishers began to see the renewal.
        if self._paused_until is None or not self._conn.value(self._queries["is_ahead"], until=old):
            raise self._lapsed()

    def _wait_for_lane(self, outbox: str, lane: int) -> None:
        with self._conn.atomic(self._begin):
            self._conn.run(self._queries["lock_lane"], outbox=outbox, lane=lane)

    def _switch(self, info: TopicInfo, detail: dict[str, object]) -> None:
        conn, topic = self._conn, self._topic
        with conn.atomic(self._begin):
            # Without these locks the pause could end before the commit, and a batch be sent under the old pin.
            conn.run(self._queries["lock_all_lanes"])
            old = self._routes.pins(conn, [topic])[topic].partitions
            mine = {"topic": topic, "topic_id": info.id, "until": self._paused_until}
            if not conn.run(self._queries["switch"], **mine, partitions=self.target).rowcount:
                raise self._lapsed()
            audit.record(conn, self._settings.database, "repartition", topic, None, {"from": old, **detail})

    def _lapsed(self) -> RelayError:
        return RelayError(
            f"The pause of {self._topic} lapsed, or the topic was created again, so events may have "
            "been published meanwhile. The pin was not moved.",
            fix="Run it again.",
        )
