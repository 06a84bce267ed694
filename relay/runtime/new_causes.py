"""Picks the events whose cause the log has yet to name, so that a flood of one error cannot hide another."""

import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping

import structlog

from relay.errors.causes import cause_of, family_of

log = structlog.get_logger()

_MOST_CAUSES = 1000
# A cause that comes back after this many seconds is a new incident.
_FORGOTTEN_AFTER = 3600.0
# One line of code may word each event's error differently. It gets this many log lines for a batch.
_MOST_OF_A_FAMILY = 5

_lock = threading.Lock()
_last_seen: OrderedDict[tuple[str, str, str], float] = OrderedDict()


def log_new_causes(side: str, name: str, stopped: Iterable[tuple[str, Mapping[str, object]]]) -> None:
    """Logs `new_cause` for the first event of each cause that is new to this outbox or sink. Any thread may call it.

    `stopped` has each event's error, and the fields that name the event in a log line.
    """
    counts: Counter[str] = Counter()
    examples: dict[str, Mapping[str, object]] = {}
    for error, names in stopped:
        cause = cause_of(error, str(names["aggregate_id"] or ""), str(names["event_id"] or ""))
        counts[cause] += 1
        examples.setdefault(cause, names)
    families: Counter[tuple[str, str]] = Counter()
    for cause, count in counts.most_common():
        family = family_of(cause)
        if families[family] < _MOST_OF_A_FAMILY and _is_new((side, name, cause)):
            families[family] += 1
            log.warning("new_cause", **{side: name}, **examples[cause], error=cause, in_batch=count)


def _is_new(key: tuple[str, str, str]) -> bool:
    now = time.monotonic()
    with _lock:
        before = _last_seen.pop(key, None)
        _last_seen[key] = now
        if len(_last_seen) > _MOST_CAUSES:
            _last_seen.popitem(last=False)
    return before is None or now - before > _FORGOTTEN_AFTER
