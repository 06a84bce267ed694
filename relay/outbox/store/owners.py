"""The owners of many transactional outboxes, read and kept alive together."""

from collections.abc import Collection

from relay.config import Settings
from relay.outbox.store.intents import OwnerState
from relay.postgres.arrays import integers
from relay.postgres.connection import Connection, opening
from relay.postgres.migrations import schema_of
from relay.postgres.pipeline import Statement
from relay.postgres.queries import Queries


class OwnerRows:
    """Does for many outboxes what `Intents.owner` and `Intents.keep_token` do for one."""

    def __init__(self, settings: Settings) -> None:
        self._queries = Queries("outbox/tenants", schema=schema_of(settings.database))
        begin = opening(settings.database.timeout, idle=2 * settings.outbox.produce_timeout + 5, lock=1)
        self._opening = [Statement(query) for query in begin.split(b";")]
        self._last = Statement(Queries("outbox/intents")["durable_commit"])

    def read(self, conn: Connection, outboxes: list[str]) -> dict[str, OwnerState]:
        return {
            name: OwnerState(*state) for name, *state in conn.run(self._queries["owners"], names=outboxes)
        }

    def keep_tokens(self, conn: Connection, tokens: Collection[int]) -> set[int]:
        """Locks these and no others, in a transaction that it leaves open. Returns those that own an outbox."""
        values = {"tokens": integers(tokens)}
        asking = [Statement(self._queries[name], values) for name in ("keep_tokens", "valid_tokens")]
        ending = [Statement(b"COMMIT")] if conn.pgconn.transaction_status else []
        # A query keeps its snapshot until the next statement, so the last one is a SET.
        *_, valid, _ = conn.pipelined.run(*ending, *self._opening, *asking, self._last)
        return {token for (token,) in valid}
