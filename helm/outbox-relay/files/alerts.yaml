# Prometheus loads this file as it is. The chart includes it too: it narrows each {job!=""} to its release,
# and puts its own values before the comments that name an objective (in seconds).
#
# Replicas report the same backlog and the same parked events, so rules take the maximum, never the sum.
groups:
  - name: outbox-relay
    rules:
      - alert: RelayOutboxBehind
        expr: |
          max by (namespace, job, outbox) (relay_outbox_oldest_age_seconds{job!=""})
            > 60 # publish objective
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }}: an event has been in {{ $labels.outbox }} for {{ $value | humanizeDuration }}."
          runbook_url: docs/runbook.md#relayoutboxbehind

      - alert: RelaySinkBehind
        expr: |
          max by (namespace, job, sink) (relay_sink_oldest_record_age_seconds{job!=""})
            > 60 # sink objective
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }}: sink {{ $labels.sink }} is {{ $value | humanizeDuration }} behind."
          runbook_url: docs/runbook.md#relaysinkbehind

      - alert: RelayCallsBehind
        expr: |
          max by (namespace, job, sink) (relay_sink_oldest_queued_call_age_seconds{job!=""})
            > 60 # sink objective
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }}: an event of sink {{ $labels.sink }} has waited {{ $value | humanizeDuration }} for its call."
          runbook_url: docs/runbook.md#relaycallsbehind

      - alert: RelayEventsParked
        expr: max by (namespace, job, side, name) (relay_parked_events{job!=""}) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }}: {{ $labels.side }} {{ $labels.name }} has {{ $value }} parked event(s)."
          runbook_url: docs/runbook.md#relayeventsparked

      - alert: RelayStateRegression
        # The second part catches a regression that came before the process's first scrape.
        expr: |
          max by (namespace, job, sink) (
            increase(relay_sink_regressions_total{job!=""}[15m]) > 0
            or (relay_sink_regressions_total{job!=""} > 0 unless last_over_time(relay_sink_regressions_total{job!=""}[1h] offset 15m))
          )
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }}: sink {{ $labels.sink }} applied an event after a later one of its aggregate."
          runbook_url: docs/runbook.md#relaystateregression

      - alert: RelayRetentionGap
        expr: max by (namespace, job, sink) (relay_sink_retention_gaps{job!=""}) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }}: Kafka no longer has records that sink {{ $labels.sink }} has not read."
          runbook_url: docs/runbook.md#relayretentiongap

      - alert: RelayForeignDeletes
        expr: max by (namespace, job, outbox) (relay_outbox_foreign_deletes{job!=""}) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }}: others delete rows from {{ $labels.outbox }}, perhaps before they are sent."
          runbook_url: docs/runbook.md#relayforeigndeletes

      - alert: RelayHiddenRows
        expr: max by (namespace, job, outbox) (relay_outbox_hidden_rows{job!=""}) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }}: row security hides about {{ $value }} row(s) of {{ $labels.outbox }} from the relay."
          runbook_url: docs/runbook.md#relayhiddenrows

      - alert: RelaySequenceWentBack
        expr: max by (namespace, job, outbox) (relay_outbox_sequence_went_back{job!=""}) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }}: the ids of {{ $labels.outbox }} have gone back, and publishing has stopped. `relay baseline --restart --execute` resumes it."
          runbook_url: docs/runbook.md#relaysequencewentback

      - alert: RelayTransactionsStopped
        expr: max by (namespace, job, outbox) (relay_outbox_transactions_stopped{job!=""}) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }}: transactional publishing of {{ $labels.outbox }} has stopped. `relay transactions reset` shows why."
          runbook_url: docs/runbook.md#relaytransactionsstopped

      - alert: RelayRecordsSkipped
        expr: max by (namespace, job, sink) (relay_sink_skipped_records{job!=""}) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }}: the offsets of sink {{ $labels.sink }} were moved past {{ $value }} record(s)."
          runbook_url: docs/runbook.md#relayrecordsskipped

      - alert: RelayAggregatesWaiting
        expr: max by (namespace, job, sink) (relay_sink_waiting_aggregates{job!=""}) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }}: {{ $value }} aggregate(s) of sink {{ $labels.sink }} wait for something that the handler needs."
          runbook_url: docs/runbook.md#relayaggregateswaiting

      - alert: RelayIdCollision
        # The second part catches a collision that came before the process's first scrape.
        expr: |
          max by (namespace, job, sink) (
            increase(relay_sink_id_collisions_total{job!=""}[15m]) > 0
            or (relay_sink_id_collisions_total{job!=""} > 0 unless last_over_time(relay_sink_id_collisions_total{job!=""}[1h] offset 15m))
          )
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }}: sink {{ $labels.sink }} got a known event id with other content."
          runbook_url: docs/runbook.md#relayidcollision

      - alert: RelayPinMismatch
        expr: max by (namespace, job, outbox) (relay_outbox_pin_mismatch_topics{job!=""}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }}: {{ $value }} topic(s) have partitions that the publisher does not use."
          runbook_url: docs/runbook.md#relaypinmismatch

      - alert: RelayAbsent
        # Each publisher and sink exports relay_parked_events, so one that vanishes is missed by name.
        # The last part takes its labels from the selector, and only while no function stands between the two.
        expr: |
          (
            group by (namespace, job, side, name) (last_over_time(relay_parked_events{job!=""}[1d]))
            unless group by (namespace, job, side, name) (relay_parked_events{job!=""})
          )
          or absent_over_time(relay_build_info{job!=""}[1d])
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: '{{ or $labels.job "Any job" }}: no relay reports{{ with $labels.name }} for {{ $labels.side }} {{ . }}{{ end }}.'
          runbook_url: docs/runbook.md#relayabsent

      - alert: RelayStalled
        expr: max by (namespace, job, instance) (time() - relay_last_cycle_timestamp_seconds{job!=""}) > 180
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }}: a loop on {{ $labels.instance }} has not finished a step for {{ $value | humanizeDuration }}."
          runbook_url: docs/runbook.md#relaystalled

      - alert: RelayOutage
        # Ages and counts come from the database, so they stand still while it is down.
        expr: max by (namespace, job) (relay_outage{job!=""}) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }}: the relay is waiting for PostgreSQL, Kafka or something that a handler needs."
          runbook_url: docs/runbook.md#relayoutage

      - alert: RelaySinkUnassigned
        expr: max by (namespace, job, sink) (relay_sink_assigned_partitions{job!=""}) == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }}: no replica of sink {{ $labels.sink }} reads any partition."
          runbook_url: docs/runbook.md#relaysinkunassigned

      - alert: RelayRebalanceStorm
        expr: |
          max by (namespace, job, sink) (increase(relay_sink_rebalances_total{job!=""}[15m])) >= 3
          and 2 * max by (namespace, job, sink) (relay_sink_oldest_record_age_seconds{job!=""})
            > 60 # sink objective
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }}: sink {{ $labels.sink }} keeps rebalancing and is falling behind."
          runbook_url: docs/runbook.md#relayrebalancestorm

      # A deploy is any start in the last 30 minutes, so the half hour before that is the one to compare with.
      # Below a quarter of a second, a doubling is noise.
      - alert: RelayPublisherSlowerAfterDeploy
        expr: |
          histogram_quantile(0.99, sum by (namespace, job, outbox, le) (rate(relay_outbox_latency_seconds_bucket{job!=""}[5m])))
            > 0.25
            >= 2 * histogram_quantile(0.99, sum by (namespace, job, outbox, le) (rate(relay_outbox_latency_seconds_bucket{job!=""}[30m] offset 30m)))
          and on (namespace, job) time() - max by (namespace, job) (relay_start_timestamp_seconds{job!=""}) < 1800
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }}: the p99 from insert to Kafka has doubled since a deploy."
          runbook_url: docs/runbook.md#relaypublisherslowerafterdeploy

      - alert: RelaySinkSlowerAfterDeploy
        expr: |
          histogram_quantile(0.99, sum by (namespace, job, sink, le) (rate(relay_sink_end_to_end_seconds_bucket{job!=""}[5m])))
            > 0.25
            >= 2 * histogram_quantile(0.99, sum by (namespace, job, sink, le) (rate(relay_sink_end_to_end_seconds_bucket{job!=""}[30m] offset 30m)))
          and on (namespace, job) time() - max by (namespace, job) (relay_start_timestamp_seconds{job!=""}) < 1800
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }}: the end-to-end p99 of sink {{ $labels.sink }} has doubled since a deploy."
          runbook_url: docs/runbook.md#relaysinkslowerafterdeploy

      - alert: RelaySagaStuck
        expr: max by (namespace, job, saga) (relay_saga_stuck{job!=""}) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }}: {{ $value }} saga(s) of {{ $labels.saga }} wait for an operator."
          runbook_url: docs/runbook.md#relaysagastuck
