"""Chooses witnesses: other aggregates' events whose success shows that a suspect's failure is not an outage."""

import random
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing

from relay.config import Settings
from relay.errors import RegistryUnavailable
from relay.inbox.apply.blame import Blame
from relay.inbox.consumer.records import Received, RecordReader
from relay.kafka.cluster import Cluster, Partition
from relay.kafka.scanner import scan

_SCAN_TIME = 1.0
_MOST_REMEMBERED = 200_000
_MOST_SCANNED = 20_000

Filter = Callable[[list[Received]], list[Received]]


class Witnesses:
    """Finds one worker's candidates. Each is its aggregate's next event, so the handler sees nothing out of order."""

    def __init__(self, settings: Settings, cluster: Cluster, reader: RecordReader, blame: Blame) -> None:
        self._settings, self._cluster, self._reader, self._blame = settings, cluster, reader, blame
        self.proven: Received | None = None  # the last witness that succeeded, which is tried first
        self._scanned_to: dict[Partition, int] = {}
        self._scanned_holds: set[int] = set()

    def candidates(
        self, suspect: Received, batch: list[Received], unfetched: Mapping[Partition, int], only_new: Filter
    ) -> Iterator[Received]:
        """Yields a few events to try, others each time. With `unfetched` offsets, it also looks past the batch.

        `only_new` leaves out repeats and unwanted events, which the handler would never get.
        """
        if proven := self.proven:
            self.proven = None
            yield proven
        heads: dict[bytes, Received] = {}
        for event in only_new(batch):
            heads.setdefault(self._reader.hold_of(event), event)
        # At random, because bad events come in runs.
        eligible = [event for event in heads.values() if self._is_eligible(event, suspect)]
        yield from random.sample(eligible, min(len(eligible), 2))
        if unfetched and (found := self._scan_past_batch(suspect, heads, unfetched, only_new)):
            yield found

    def _is_eligible(self, event: Received, suspect: Received) -> bool:
        """Whether the event can be a witness. One that has failed too must wait until the suspect has failed again."""
        return not event.problem and self._blame.failed_at(event) < self._blame.failed_at(suspect)

    def _scan_past_batch(
        self,
        suspect: Received,
        heads: Mapping[bytes, Received],
        unfetched: Mapping[Partition, int],
        only_new: Filter,
    ) -> Received | None:
        """Reads on past the batch for a moment, from where it last stopped, and returns the farthest candidate."""
        starts = {p: max(offset, self._scanned_to.get(p, 0)) for p, offset in unfetched.items()}
        stretches = {p: range(starts[p], end) for p, end in self._cluster.end_offsets(starts).items()}
        scanned, deadline, reached_end = [], None, True
        with closing(scan(self._settings, stretches)) as records:
            for r in records:
                try:
                    event = self._reader.fetch_and_read(*r)
                except RegistryUnavailable:
                    break
                self._scanned_to[r.topic, r.partition] = r.offset + 1
                hold = self._reader.hold_of(event)
                if hold not in heads and hash(hold) not in self._scanned_holds:
                    scanned.append(event)
                deadline = deadline or time.monotonic() + _SCAN_TIME
                if time.monotonic() > deadline or len(scanned) == _MOST_SCANNED:
                    reached_end = False
                    break
        found = None
        for event in only_new(scanned):
            if hash(hold := self._reader.hold_of(event)) not in self._scanned_holds:
                self._scanned_holds.add(hash(hold))
                found = event if self._is_eligible(event, suspect) else found
        if reached_end:
            self._scanned_to, self._scanned_holds = {}, set()
        if len(self._scanned_holds) > _MOST_REMEMBERED:
            self._scanned_holds.clear()
        return found
