"""The metrics and log lines of a publisher's committed batch."""

import structlog

from relay.outbox.batch import Batch
from relay.outbox.store import Store
from relay.runtime import metrics

log = structlog.get_logger()

_LOGGED_ROWS = 5


def report(store: Store, batch: Batch) -> None:
    label, rows, now = store.settings.outbox.label, batch.acknowledged, batch.acknowledged_at
    if rows:
        ages = [
            now - created if created < now else 0.0 for row in rows if (created := row.created) is not None
        ]
        metrics.PUBLISHED.labels(label).inc(len(rows))
        metrics.PUBLISH_TIME.observe(label, ages)
        metrics.PUBLISH_BATCH.observe(label, [len(rows)])
    parked = [(row, stop) for row, stop in batch.new_holds() if stop.state == "parked"]
    if parked:
        metrics.ERRORS.labels("bad_event").inc(len(parked))
    for row, stop in parked[:_LOGGED_ROWS]:
        names = {"topic": row.topic, "aggregate_id": row.key, "event_id": row.event_id}
        shown = {name: (value or b"")[:200].decode(errors="replace") for name, value in names.items()}
        log.warning("parked", outbox=store.name, **shown, error=stop.error, in_batch=len(parked))
