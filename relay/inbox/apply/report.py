"""The metrics and log lines of a sink's committed transaction."""

import structlog

from relay.inbox.apply.blame import names_of
from relay.inbox.apply.outcome import BatchOutcome
from relay.inbox.consumer.records import Received
from relay.runtime import metrics

log = structlog.get_logger()

_LOGGED_EVENTS = 5


def report(sink: str, outcome: BatchOutcome) -> None:
    if not outcome.count:
        return
    metrics.APPLIED.labels(sink).inc(len(outcome.applied))
    metrics.DUPLICATES.labels(sink).inc(outcome.duplicates)
    metrics.FILTERED.labels(sink).inc(outcome.filtered)
    metrics.STALE.labels(sink).inc(outcome.stale)
    metrics.REGRESSIONS.labels(sink).inc(len(outcome.regressions))
    metrics.HANDLER_TIME.observe(sink, [outcome.seconds] if outcome.seconds else [])
    metrics.ID_COLLISIONS.labels(sink).inc(len(outcome.collisions))
    for event in outcome.collisions[:_LOGGED_EVENTS]:
        log.error(
            "id_collision",
            sink=sink,
            **names_of(event),
            partition=event.partition,
            offset=event.offset,
            in_batch=len(outcome.collisions),
            fix=f'it was dropped as a repeat. Set sinks.{sink}.on_id_collision = "park", and read it again',
        )
    for event, highest in outcome.regressions[:_LOGGED_EVENTS]:
        log.warning("regression", sink=sink, **names_of(event), sequence=event.sequence, applied=highest)


def log_stopped(sink: str, parked: list[Received], waiting: list[Received]) -> None:
    metrics.ERRORS.labels("bad_event").inc(len(parked))
    for line, events in (("parked", parked), ("aggregate_waits", waiting)):
        for event in events[:_LOGGED_EVENTS]:
            log.warning(line, sink=sink, **names_of(event), error=event.problem, in_batch=len(events))


def observe_ages(sink: str, applied: list[Received], committed_at: float) -> None:
    """Measures each event's time from its source to this commit. Any thread may call it."""
    times = [at.timestamp() if (at := e.occurred_at) else e.timestamp / 1000 for e in applied]
    metrics.END_TO_END.observe(sink, [committed_at - at if at < committed_at else 0.0 for at in times])
