"""How long an operator waits for the causes of a large incident."""

import statistics
import time

HOLDS = 100_000
# Every message differs, in the aggregate's id and in a UUID.
PARK = """
WITH holds AS (
    INSERT INTO relay.sink_holds (sink, hold, error, attempts)
    SELECT 'billing', sha256(int4send(n)),
           format('%%s: order-%%s has no invoice %%s (at billing.py:12)',
                  (ARRAY['KeyError', 'ValueError'])[n %% 2 + 1], n, gen_random_uuid()), 1
    FROM generate_series(1, %(count)s) n)
INSERT INTO relay.sink_events
    (sink, event_id, hold, aggregate_id, topic, partition, kafka_offset, kafka_timestamp, value)
SELECT 'billing', 'placed-' || n, sha256(int4send(n)), 'order-' || n, 'orders', 0, n, 0, '{}'
FROM generate_series(1, %(count)s) n
"""


def causes(lab, report):
    """Against `--json`, which counts nothing but prints every event."""
    with lab.database() as database:
        database.execute(PARK, {"count": min(HOLDS, lab.events)})

        def seconds(*arguments):
            began = time.monotonic()
            done = lab.relay.run(*arguments, database=database, expect=None)
            assert "has no invoice #" in done.stdout, done.describe()
            return time.monotonic() - began

        def median(*arguments):
            return statistics.median(seconds(*arguments) for _ in range(lab.runs))

        whole = median("parked", "list", "--json")
        for command in (["parked", "list"], ["status"]):
            what = f"`relay {' '.join(command)}` with {min(HOLDS, lab.events):,} holds, against listing them as JSON"
            report.ratio(what, median(*command), whole, "s", at_most=1)
