"""What `deliver` and `run_saga` return."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Delivered:
    """What became of the events, by id. The last three include those that earlier calls left in the sink."""

    applied: list[str]
    duplicates: int
    parked: dict[str, str]  # with each one's error
    waiting: dict[str, str]  # for something that is unavailable
    held: list[str]  # behind a parked or waiting event


@dataclass(frozen=True)
class SagaEnd:
    """How a saga ended: `completed`, `compensated` or `stuck`."""

    status: str
    data: dict[str, Any]
    cause: str | None  # why it turned back
    error: str | None  # the last failure of a stuck one
