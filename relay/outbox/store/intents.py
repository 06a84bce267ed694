"""What PostgreSQL keeps for a transactional outbox: its owner, and the last batch of each of the owner's senders."""

import json
import struct
import zlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from operator import attrgetter
from typing import Literal, NamedTuple

from psycopg import sql

from relay.config import Settings
from relay.outbox.batch import Row
from relay.postgres.arrays import integers
from relay.postgres.connection import Connection, opening
from relay.postgres.migrations import schema_of
from relay.postgres.pipeline import Statement
from relay.postgres.queries import Queries, fragment

# A transactional outbox shifts the lane numbers that it stores, and has one more lane. Migration 0008 says why.
LANE_SHIFT, EXTRA_LANE = 64, 127

IntentState = Literal["open", "committed", "settled", "aborted"]


class OwnerState(NamedTuple):
    """The publisher that may send an outbox's batches."""

    identity: str
    token: int | None
    publisher: str | None
    since: datetime | None
    stopped: str | None  # why publishing waits for an operator
    is_alive: bool  # also false for an instant whenever the owner renews its lock


class SentRecord(NamedTuple):
    """Where one of a batch's records is. If a reader can see it, the whole batch was committed."""

    topic: str
    topic_id: str
    partition: int
    offset: int


@dataclass(frozen=True)
class Intent:
    """A batch, as it is recorded before its Kafka transaction commits."""

    sender: str
    number: int
    state: IntentState
    token: int | None
    producer: int  # which of the sender's transactional ids it uses now
    transactional_id: str | None
    records: list[SentRecord]  # the number is committed on the first one's topic
    ids: list[int]
    checksums: bytes

    @property
    def rows(self) -> set[tuple[int, int]]:
        """Each row's order value and `checksum`. An order value alone need not be unique."""
        return set(zip(self.ids, struct.unpack(f"!{len(self.ids)}I", self.checksums), strict=True))


def checksum(event_id: bytes | None) -> int:
    return zlib.crc32(event_id or b"")


def identify(rows: Sequence[Row]) -> tuple[list[int], bytes]:
    """The `ids` and `checksums` of an intent for these rows."""
    event_ids = list(map(attrgetter("event_id"), rows))
    sums = map(checksum if None in event_ids else zlib.crc32, event_ids)  # the second makes no Python call
    return list(map(attrgetter("order"), rows)), struct.pack(f"!{len(rows)}I", *sums)


def intent_fragments(settings: Settings, outbox: str) -> dict[str, sql.Composable]:
    parts = {"schema": schema_of(settings.database), "outbox": sql.Literal(outbox)}
    lanes = {"shift": sql.Literal(LANE_SHIFT), "extra_lane": sql.Literal(EXTRA_LANE)}
    return parts | lanes | {"home": fragment("outbox/intents", "home", **parts)}


class Intents:
    """One outbox's owner and intents, on one connection. A method that does not commit works in any transaction."""

    def __init__(self, conn: Connection, settings: Settings, outbox: str) -> None:
        self.conn, self._queries = conn, Queries("outbox/intents", **intent_fragments(settings, outbox))
        idle = 2 * settings.outbox.produce_timeout + 5  # as long as a frozen publisher keeps its lanes
        self._begin = opening(settings.database.timeout, idle=idle, lock=1, index_plans=True)
        self._begin += b";" + self._queries["durable_commit"]
        self._opening = [Statement(query) for query in self._begin.split(b";")]

    # The owner.

    def owner(self) -> OwnerState | None:
        """None unless the outbox is transactional."""
        found = self.conn.run(self._queries["owner"]).fetchone()
        return OwnerState(*found) if found else None

    def is_copy(self) -> bool:
        """Whether the outbox's identity was made for another database."""
        return bool(self.conn.value(self._queries["is_copy"]))

    def has_token(self, token: int) -> bool:
        return bool(self.conn.value(self._queries["has_token"], token=token))

    def keep_token(self, token: int, *, renewing: bool) -> bool:
        """Shows the others that this publisher lives, and returns whether it is the owner.

        It leaves a transaction open, because a pooler carries no other lock. The transaction has no snapshot and
        writes nothing, and the server ends it if this process freezes.
        """
        asking = [Statement(self._queries[name], {"token": token}) for name in ("has_token", "keep_token")]
        ending = [Statement(b"COMMIT")] if renewing else []
        # A query keeps its snapshot until the next statement, so the last one is a SET.
        *_, [(is_owner,)], _, _ = self.conn.pipelined.run(*ending, *self._opening, *asking, self._opening[-1])
        return bool(is_owner)

    def take_over(self, old: OwnerState, token: int, publisher: str, senders: Collection[str]) -> bool:
        """Commits. Returns False if another publisher was faster."""
        with self.conn.atomic(self._begin):
            values = {"token": token, "old_token": old.token, "publisher": publisher}
            if not self.conn.run(self._queries["take_over"], **values).rowcount:
                return False
            self.conn.run(self._queries["add_senders"], senders=list(senders))
        return True

    def stop(self, token: int, why: str) -> bool:
        """Commits. Returns False if this publisher has been replaced, since what it saw may be its successor's work."""
        with self.conn.atomic(self._begin):
            return bool(self.conn.run(self._queries["stop"], token=token, why=why).rowcount)

    def reset(self, assumed: IntentState | None) -> None:
        """Gives the outbox a new identity and ends a stop. `assumed` is what became of the open intents."""
        self.conn.run(self._queries["reset"])
        if assumed:
            self.conn.run(self._queries["assume"], state=assumed)

    # Intents.

    def last(self) -> list[Intent]:
        """One for each sender."""
        return [
            Intent(
                sender, number, state, token, producer, used, list(map(SentRecord._make, records)), ids, sums
            )
            for sender, number, state, token, producer, used, records, ids, sums in self.conn.run(
                self._queries["last_intents"]
            )
        ]

    def write(self, intent: Intent, finished: Mapping[str, int]) -> bool:
        """Commits durably, in one round trip.

        Returns False if the token or the number is out of date, or if a batch that was `finished` is open again.
        """
        values = vars(intent) | {
            "finished": json.dumps(finished),
            "records": json.dumps(intent.records),
            "ids": integers(intent.ids),
            "checksums": intent.checksums.hex(),
        }
        writing = Statement(self._queries["write"], values)
        *_, written, _ = self.conn.pipelined.run(*self._opening, writing, Statement(b"COMMIT"))
        return bool(written)

    def finish(self, intent: Intent, state: Literal["settled", "aborted"]) -> bool:
        """Returns False if it was finished already."""
        values = {"sender": intent.sender, "number": intent.number, "state": state}
        [finished] = self.conn.pipelined.run(Statement(self._queries["finish"], values))
        return bool(finished)

    def check_writable(self) -> None:
        self.conn.run(self._queries["check_writable"])


def unfinished(intents: Iterable[Intent]) -> list[Intent]:
    return [intent for intent in intents if intent.state in ("open", "committed")]
