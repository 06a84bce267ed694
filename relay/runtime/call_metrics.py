"""The metrics of sinks that call out."""

from relay.runtime.metrics import Histogram, _sink_counter, _sink_gauge

FAILED_CALLS = _sink_counter("failed_calls", "Calls of a function or a webhook that did not succeed.")
QUEUED_CALLS = _sink_gauge("queued_calls", "Stored events that only wait for their call.")
QUEUED_CALL_AGE = _sink_gauge("oldest_queued_call_age_seconds", "Age of the oldest of those.")
CALL_TIME = Histogram("relay_sink_call_seconds", "One call of a function or a webhook.", "sink")
