"""What became of a batch's events."""

from dataclasses import dataclass, field

from relay.inbox.consumer.records import Received


@dataclass
class BatchOutcome:
    """What became of a batch's first `count` events. Those `aside` are parked if they have a problem, or else held."""

    count: int = 0
    applied: list[Received] = field(default_factory=list)
    aside: list[Received] = field(default_factory=list)
    regressions: list[tuple[Received, int]] = field(default_factory=list)
    collisions: list[Received] = field(default_factory=list)
    suspect: Received | None = None  # the next event, if it needs a witness or a transaction of its own
    filtered: int = 0
    stale: int = 0
    seconds: float = 0.0

    @property
    def duplicates(self) -> int:
        return self.count - len(self.applied) - len(self.aside) - self.filtered
