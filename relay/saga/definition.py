"""A saga's definition. It is plain data, which each saga copies when it starts."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass
from functools import cached_property, lru_cache
from hashlib import sha256
from typing import Any
from uuid import UUID

from psycopg import sql

from relay.config.values import TOPIC_RULE, is_legal_topic
from relay.postgres.borrowed import borrow, borrow_async
from relay.postgres.jsonb import dump_json
from relay.postgres.queries import Queries

_ID_BYTES = 255
_MOST_STEPS = 100
_LONGEST_WAIT = 366 * 86400
# No colon, which separates the names in an idempotency key.
_NAME = re.compile(r"[A-Za-z0-9._-]{1,100}")


@dataclass(frozen=True)
class Step:
    """One step of a saga. `command` and `compensation` are event types, both sent to `topic`. Times are in seconds."""

    name: str
    _: KW_ONLY
    topic: str
    command: str
    compensation: str | None = None
    pivot: bool = False
    timeout: float = 30
    retries: int = 3
    compensation_retries: int = 10
    backoff: float = 1

    def __post_init__(self) -> None:
        _check_name("step", self.name)
        where = f"step {self.name}"
        _check_topic(where, self.topic)
        for kind in (self.command, *([] if self.compensation is None else [self.compensation])):
            if not (isinstance(kind, str) and kind and kind.isprintable()):
                raise ValueError(f"{where}: {kind!r} is not an event type. Write one such as 'ReserveStock'")
        if self.command == self.compensation:
            raise ValueError(f"{where}: the command and its compensation need different event types")
        for name, seconds in (("timeout", self.timeout), ("backoff", self.backoff)):
            if not (isinstance(seconds, int | float) and 0.001 <= seconds <= _LONGEST_WAIT):
                raise ValueError(f"{where}: {name} is a number of seconds, from 0.001 up to a year")
        for name, count in (("retries", self.retries), ("compensation_retries", self.compensation_retries)):
            if not (isinstance(count, int) and count >= 0):
                raise ValueError(f"{where}: {name} is a whole number, 0 or more")


@dataclass(frozen=True)
class Saga:
    """A named list of steps. With an `outcome_topic`, each run ends by sending SagaCompleted or SagaCompensated
    there.
    """

    name: str
    steps: Sequence[Step]
    _: KW_ONLY
    outcome_topic: str | None = None

    def __post_init__(self) -> None:
        _check_name("saga", self.name)
        object.__setattr__(self, "steps", tuple(self.steps))
        where = f"saga {self.name}"
        if self.outcome_topic is not None:
            _check_topic(where, self.outcome_topic)
        if not (0 < len(self.steps) <= _MOST_STEPS and all(isinstance(step, Step) for step in self.steps)):
            raise ValueError(f"{where}: give a list of 1 to {_MOST_STEPS} Step objects")
        if len({step.name for step in self.steps}) < len(self.steps):
            raise ValueError(f"{where}: two steps have one name, and would share an idempotency key")
        if sum(step.pivot for step in self.steps) > 1:
            raise ValueError(f"{where}: only one step can be the pivot. Keep the first")
        for position, step in enumerate(self.steps):
            if step.compensation and is_past_pivot(self, position):
                raise ValueError(
                    f"{where}: {step.name} follows the pivot, so its compensation would never run"
                )

    @property
    def version(self) -> str:
        """A short hash of the definition."""
        return sha256(self._json.encode()).hexdigest()[:8]

    def start(
        self,
        conn: Any,
        saga_id: str | int | UUID,
        data: Mapping[str, Any] | None = None,
        *,
        traceparent: str | None = None,
        schema: str = "relay",
    ) -> bool:
        """Starts a saga when `conn`'s transaction commits. Returns False if this id already has one.

        `conn` is a connection or session, as for `relay.emit`.
        """
        borrowed = borrow(conn, "Use `await start_async(...)`.")
        return bool(borrowed.fetch(*self._insertion(saga_id, data, traceparent, schema)))

    async def start_async(
        self,
        conn: Any,
        saga_id: str | int | UUID,
        data: Mapping[str, Any] | None = None,
        *,
        traceparent: str | None = None,
        schema: str = "relay",
    ) -> bool:
        """`start` for an asynchronous connection or session."""
        borrowed = borrow_async(conn, "Use `start(...)`.")
        return bool(await borrowed.fetch(*self._insertion(saga_id, data, traceparent, schema)))

    def _insertion(
        self, saga_id: object, data: Mapping[str, Any] | None, traceparent: str | None, schema: str
    ) -> tuple[bytes, dict[str, object]]:
        if not (isinstance(saga_id, str | int | UUID) and 0 < len(str(saga_id).encode()) <= _ID_BYTES):
            raise ValueError(f"a saga's id is a string, an integer or a UUID of 1 to {_ID_BYTES} bytes")
        if not isinstance(data, Mapping | None):
            raise ValueError(
                f"a saga's data is a dict, which replies add to, and not a {type(data).__name__}"
            )
        return Queries("saga/saga", schema=sql.Identifier(schema))["start"], {
            "saga": self.name,
            "saga_id": str(saga_id),
            "definition": self._json,
            "data": dump_json(dict(data or {})),
            "trace": dump_json({"traceparent": traceparent}) if traceparent else None,
        }

    @cached_property
    def _json(self) -> str:
        return dump_json(asdict(self), sort_keys=True)


@lru_cache(maxsize=256)
def from_stored(text: str) -> Saga:
    stored = json.loads(text)
    return Saga(**{**stored, "steps": [Step(**step) for step in stored["steps"]]})


def is_past_pivot(saga: Saga, position: int) -> bool:
    return any(step.pivot for step in saga.steps[:position])


def _check_name(kind: str, name: object) -> None:
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise ValueError(f"{name!r}: a {kind}'s name has 1 to 100 ASCII letters, digits, '.', '_' or '-'")


def _check_topic(where: str, topic: object) -> None:
    if not (isinstance(topic, str) and is_legal_topic(topic)):
        raise ValueError(f"{where}: {topic!r} is not allowed: {TOPIC_RULE}")
