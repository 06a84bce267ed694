"""Words the causes with which `relay parked list` and `relay status` begin."""

from collections.abc import Callable, Iterator
from datetime import UTC, datetime

from relay.errors.text import one_line
from relay.ops.causes import Cause

_SHOWN = 20
_SOURCES = 3


def cause_lines(
    causes: list[Cause], command: Callable[[Cause], str | None] = lambda _: None
) -> Iterator[str]:
    """Plain lines, not a table: a cause that was folded into a cell could not be pasted after --error."""
    if not causes:
        return
    yield f"{len(causes):,} cause(s) stop {sum(cause.count for cause in causes):,} event(s):"
    width = len(f"{causes[0].count:,}")
    for cause in causes[:_SHOWN]:
        yield f"  {cause.count:>{width},}  {cause.cause}"
        details = [f"{_where(cause)}; first {_time(cause.first)}, last {_time(cause.last)}", _example(cause)]
        yield from (" " * (width + 4) + one_line(line) for line in [*details, command(cause)] if line)
    if rest := causes[_SHOWN:]:
        yield f"  And {len(rest):,} more, of {sum(cause.count for cause in rest):,} event(s). --json has them all."
    yield ""


def _where(cause: Cause) -> str:
    sources = sorted(cause.sources, key=lambda source: (-cause.sources[source], source))
    named = [f"{s} ({cause.sources[s]:,})" for s in sources[:_SOURCES]] if len(sources) > 1 else sources
    more = f" and {len(sources) - _SOURCES:,} more" if len(sources) > _SOURCES else ""
    state = "waiting" if cause.waiting else "parked"
    if 0 < cause.waiting < cause.count:
        state = f"{cause.count - cause.waiting:,} parked and {cause.waiting:,} waiting"
    return f"{state} in {', '.join(named)}{more}"


def _example(cause: Cause) -> str:
    event = f"event {cause.event_id}" if cause.event_id else "an event without an id"
    aggregate = "" if cause.aggregate_id is None else f" of {cause.aggregate_id}"
    return f"for example {event}{aggregate}" + ("" if cause.error == cause.cause else f": {cause.error}")


def _time(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S}Z"
