"""What the dispatcher asks of the thing that it calls, and the ways in which a call can fail."""

from enum import Enum, auto
from typing import Protocol

from relay.event import Event


class CallFault(Enum):
    """What a failed call says about its event."""

    BAD_EVENT = auto()  # its content is wrong: it is parked at once
    REFUSED = auto()  # it is parked at once, unless every call is refused in the same way
    FAILED = auto()  # it is tried again, and parked if it keeps failing while other calls succeed
    UNAVAILABLE = auto()  # it is tried again, and never parked


class CallFailure(Exception):
    """A call did not succeed. `signature` is a part of the description that failures of one kind share."""

    def __init__(
        self,
        fault: CallFault,
        description: str,
        signature: str | None = None,
        *,
        retry_after: float = 0.0,
        traceback: str | None = None,
    ) -> None:
        self.fault, self.description, self.signature = fault, description, signature or description
        self.retry_after, self.traceback = retry_after, traceback
        super().__init__(description)


class Endpoint(Protocol):
    """A function or a webhook. It is called from several threads."""

    may_crash: bool  # whether a call can end the process
    timeout: float  # a call that takes longer is given up
    too_slow: str  # the error of such a call

    def call(self, event: Event) -> None:
        """Returns once the event has been taken, or raises CallFailure. May block."""
