# promtool test rules tests/deploy/alert_cases.yaml
# Each case lists every alert that may fire, so its other jobs show what must stay quiet.
rule_files: [../../helm/outbox-relay/files/alerts.yaml]
tests:
  - name: "RelayOutboxBehind: two replicas that each see 40 s are not 80 s behind"
    interval: 1m
    input_series:
      - {series: 'relay_outbox_oldest_age_seconds{job="late",instance="a",outbox="outbox"}', values: 90x20}
      - {series: 'relay_outbox_oldest_age_seconds{job="late",instance="b",outbox="outbox"}', values: 85x20}
      - {series: 'relay_outbox_oldest_age_seconds{job="fine",instance="a",outbox="outbox"}', values: 40x20}
      - {series: 'relay_outbox_oldest_age_seconds{job="fine",instance="b",outbox="outbox"}', values: 40x20}
    alert_rule_test:
      - {alertname: RelayOutboxBehind, eval_time: 4m, exp_alerts: []}
      - alertname: RelayOutboxBehind
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, job: late, outbox: outbox}
            exp_annotations:
              summary: "late: an event has been in outbox for 1m 30s."
              runbook_url: docs/runbook.md#relayoutboxbehind

  - name: "RelaySinkBehind: one late replica is enough"
    interval: 1m
    input_series:
      - {series: 'relay_sink_oldest_record_age_seconds{job="late",instance="a",sink="view"}', values: 0x20}
      - {series: 'relay_sink_oldest_record_age_seconds{job="late",instance="b",sink="view"}', values: 120x20}
      - {series: 'relay_sink_oldest_record_age_seconds{job="fine",instance="a",sink="view"}', values: 40x20}
      - {series: 'relay_sink_oldest_record_age_seconds{job="fine",instance="b",sink="view"}', values: 40x20}
    alert_rule_test:
      - {alertname: RelaySinkBehind, eval_time: 4m, exp_alerts: []}
      - alertname: RelaySinkBehind
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, job: late, sink: view}
            exp_annotations:
              summary: "late: sink view is 2m 0s behind."
              runbook_url: docs/runbook.md#relaysinkbehind

  - name: "RelayEventsParked: an event that a retry frees pages nobody"
    interval: 1m
    input_series:
      - {series: 'relay_parked_events{job="parked",instance="a",side="sink",name="view"}', values: 2x20}
      - {series: 'relay_parked_events{job="parked",instance="b",side="sink",name="view"}', values: 2x20}
      - {series: 'relay_parked_events{job="freed",instance="a",side="sink",name="view"}', values: 0 0 1 1 0x16}
    alert_rule_test:
      - {alertname: RelayEventsParked, eval_time: 3m, exp_alerts: []}
      - alertname: RelayEventsParked
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, job: parked, side: sink, name: view}
            exp_annotations:
              summary: "parked: sink view has 2 parked event(s)."
              runbook_url: docs/runbook.md#relayeventsparked

  - name: "RelayStateRegression: also before a first scrape, but not an old one, nor after a missed scrape"
    interval: 1m
    input_series:
      - {series: 'relay_sink_regressions_total{job="rose",instance="a",sink="view"}', values: 0x29 1x20}
      - {series: 'relay_sink_regressions_total{job="new",instance="a",sink="view"}', values: _x30 1x20}
      - {series: 'relay_sink_regressions_total{job="old",instance="a",sink="view"}', values: 0 1x50}
      - {series: 'relay_sink_regressions_total{job="missed",instance="a",sink="view"}', values: 0 1x14 stale _x3 1x30}
      - {series: 'relay_sink_regressions_total{job="never",instance="a",sink="view"}', values: 0x50}
    alert_rule_test:
      - {alertname: RelayStateRegression, eval_time: 25m, exp_alerts: []}
      - alertname: RelayStateRegression
        eval_time: 33m
        exp_alerts:
          - exp_labels: {severity: critical, job: rose, sink: view}
            exp_annotations:
              summary: "rose: sink view applied an event after a later one of its aggregate."
              runbook_url: docs/runbook.md#relaystateregression
          - exp_labels: {severity: critical, job: new, sink: view}
            exp_annotations:
              summary: "new: sink view applied an event after a later one of its aggregate."
              runbook_url: docs/runbook.md#relaystateregression

  - name: "RelayRetentionGap: at once"
    interval: 1m
    input_series:
      - {series: 'relay_sink_retention_gaps{job="gap",instance="a",sink="view"}', values: 0 0 1x5}
      - {series: 'relay_sink_retention_gaps{job="gap",instance="b",sink="view"}', values: 0x7}
      - {series: 'relay_sink_retention_gaps{job="fine",instance="a",sink="view"}', values: 0x7}
    alert_rule_test:
      - {alertname: RelayRetentionGap, eval_time: 1m, exp_alerts: []}
      - alertname: RelayRetentionGap
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, job: gap, sink: view}
            exp_annotations:
              summary: "gap: Kafka no longer has records that sink view has not read."
              runbook_url: docs/runbook.md#relayretentiongap

  - name: "RelayForeignDeletes: at once, and once for two replicas"
    interval: 1m
    input_series:
      - {series: 'relay_outbox_foreign_deletes{namespace="shop",job="bad",instance="a",outbox="outbox"}', values: 0 0 7x10}
      - {series: 'relay_outbox_foreign_deletes{namespace="shop",job="bad",instance="b",outbox="outbox"}', values: 0 0 7x10}
      - {series: 'relay_outbox_foreign_deletes{namespace="shop",job="fine",instance="a",outbox="outbox"}', values: 0x12}
    alert_rule_test:
      - {alertname: RelayForeignDeletes, eval_time: 1m, exp_alerts: []}
      - alertname: RelayForeignDeletes
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: shop, job: bad, outbox: outbox}
            exp_annotations:
              summary: "bad: others delete rows from outbox, perhaps before they are sent."
              runbook_url: docs/runbook.md#relayforeigndeletes

  - name: "RelayHiddenRows: not for a moment, and once for two replicas"
    interval: 1m
    input_series:
      - {series: 'relay_outbox_hidden_rows{namespace="shop",job="bad",instance="a",outbox="outbox"}', values: 0 0 7x10}
      - {series: 'relay_outbox_hidden_rows{namespace="shop",job="bad",instance="b",outbox="outbox"}', values: 0 0 7x10}
      - {series: 'relay_outbox_hidden_rows{namespace="shop",job="fine",instance="a",outbox="outbox"}', values: 0 0 3 3 0x8}
    alert_rule_test:
      - {alertname: RelayHiddenRows, eval_time: 3m, exp_alerts: []}
      - alertname: RelayHiddenRows
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: shop, job: bad, outbox: outbox}
            exp_annotations:
              summary: "bad: row security hides about 7 row(s) of outbox from the relay."
              runbook_url: docs/runbook.md#relayhiddenrows

  - name: "RelaySequenceWentBack: at once, and once for two replicas"
    interval: 1m
    input_series:
      - {series: 'relay_outbox_sequence_went_back{namespace="shop",job="bad",instance="a",outbox="outbox"}', values: 0 0 1x10}
      - {series: 'relay_outbox_sequence_went_back{namespace="shop",job="bad",instance="b",outbox="outbox"}', values: 0 0 1x10}
      - {series: 'relay_outbox_sequence_went_back{namespace="shop",job="fine",instance="a",outbox="outbox"}', values: 0x12}
    alert_rule_test:
      - {alertname: RelaySequenceWentBack, eval_time: 1m, exp_alerts: []}
      - alertname: RelaySequenceWentBack
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: shop, job: bad, outbox: outbox}
            exp_annotations:
              summary: "bad: the ids of outbox have gone back, and publishing has stopped. `relay baseline --restart --execute` resumes it."
              runbook_url: docs/runbook.md#relaysequencewentback

  - name: "RelayTransactionsStopped: at once, and once for two replicas"
    interval: 1m
    input_series:
      - {series: 'relay_outbox_transactions_stopped{namespace="shop",job="bad",instance="a",outbox="outbox"}', values: 0 0 1x10}
      - {series: 'relay_outbox_transactions_stopped{namespace="shop",job="bad",instance="b",outbox="outbox"}', values: 0 0 1x10}
      - {series: 'relay_outbox_transactions_stopped{namespace="shop",job="fine",instance="a",outbox="outbox"}', values: 0x12}
    alert_rule_test:
      - {alertname: RelayTransactionsStopped, eval_time: 1m, exp_alerts: []}
      - alertname: RelayTransactionsStopped
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: shop, job: bad, outbox: outbox}
            exp_annotations:
              summary: "bad: transactional publishing of outbox has stopped. `relay transactions reset` shows why."
              runbook_url: docs/runbook.md#relaytransactionsstopped

  - name: "RelayRecordsSkipped: at once, and once for two replicas"
    interval: 1m
    input_series:
      - {series: 'relay_sink_skipped_records{namespace="shop",job="bad",instance="a",sink="view"}', values: 0 0 7x10}
      - {series: 'relay_sink_skipped_records{namespace="shop",job="bad",instance="b",sink="view"}', values: 0 0 7x10}
      - {series: 'relay_sink_skipped_records{namespace="shop",job="fine",instance="a",sink="view"}', values: 0x12}
    alert_rule_test:
      - {alertname: RelayRecordsSkipped, eval_time: 1m, exp_alerts: []}
      - alertname: RelayRecordsSkipped
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: shop, job: bad, sink: view}
            exp_annotations:
              summary: "bad: the offsets of sink view were moved past 7 record(s)."
              runbook_url: docs/runbook.md#relayrecordsskipped

  - name: "RelayCallsBehind: not for a burst that is worked off"
    interval: 1m
    input_series:
      - {series: 'relay_sink_oldest_queued_call_age_seconds{job="slow",instance="a",sink="hooks"}', values: 0 0 120x10}
      - {series: 'relay_sink_oldest_queued_call_age_seconds{job="burst",instance="a",sink="hooks"}', values: 0 0 90 90 0x8}
    alert_rule_test:
      - {alertname: RelayCallsBehind, eval_time: 3m, exp_alerts: []}
      - alertname: RelayCallsBehind
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, job: slow, sink: hooks}
            exp_annotations:
              summary: "slow: an event of sink hooks has waited 2m 0s for its call."
              runbook_url: docs/runbook.md#relaycallsbehind

  - name: "RelayAggregatesWaiting: not for a moment, and once for two replicas"
    interval: 1m
    input_series:
      - {series: 'relay_sink_waiting_aggregates{namespace="shop",job="bad",instance="a",sink="view"}', values: 0 0 7x10}
      - {series: 'relay_sink_waiting_aggregates{namespace="shop",job="bad",instance="b",sink="view"}', values: 0 0 7x10}
      - {series: 'relay_sink_waiting_aggregates{namespace="shop",job="fine",instance="a",sink="view"}', values: 0 0 3 3 0x8}
    alert_rule_test:
      - {alertname: RelayAggregatesWaiting, eval_time: 3m, exp_alerts: []}
      - alertname: RelayAggregatesWaiting
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: shop, job: bad, sink: view}
            exp_annotations:
              summary: "bad: 7 aggregate(s) of sink view wait for something that the handler needs."
              runbook_url: docs/runbook.md#relayaggregateswaiting

  - name: "RelayIdCollision: also before a first scrape, but not an old one, nor after a missed scrape"
    interval: 1m
    input_series:
      - {series: 'relay_sink_id_collisions_total{job="rose",instance="a",sink="view"}', values: 0x29 1x20}
      - {series: 'relay_sink_id_collisions_total{job="new",instance="a",sink="view"}', values: _x30 1x20}
      - {series: 'relay_sink_id_collisions_total{job="old",instance="a",sink="view"}', values: 0 1x50}
      - {series: 'relay_sink_id_collisions_total{job="missed",instance="a",sink="view"}', values: 0 1x14 stale _x3 1x30}
      - {series: 'relay_sink_id_collisions_total{job="never",instance="a",sink="view"}', values: 0x50}
    alert_rule_test:
      - {alertname: RelayIdCollision, eval_time: 25m, exp_alerts: []}
      - alertname: RelayIdCollision
        eval_time: 33m
        exp_alerts:
          - exp_labels: {severity: critical, job: rose, sink: view}
            exp_annotations:
              summary: "rose: sink view got a known event id with other content."
              runbook_url: docs/runbook.md#relayidcollision
          - exp_labels: {severity: critical, job: new, sink: view}
            exp_annotations:
              summary: "new: sink view got a known event id with other content."
              runbook_url: docs/runbook.md#relayidcollision

  - name: "RelayPinMismatch: not during a prompt repartition"
    interval: 1m
    input_series:
      - {series: 'relay_outbox_pin_mismatch_topics{job="grown",instance="a",outbox="outbox"}', values: 1x20}
      - {series: 'relay_outbox_pin_mismatch_topics{job="grown",instance="b",outbox="outbox"}', values: 1x20}
      - {series: 'relay_outbox_pin_mismatch_topics{job="moved",instance="a",outbox="outbox"}', values: 1x9 0x10}
    alert_rule_test:
      - {alertname: RelayPinMismatch, eval_time: 9m, exp_alerts: []}
      - alertname: RelayPinMismatch
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, job: grown, outbox: outbox}
            exp_annotations:
              summary: "grown: 1 topic(s) have partitions that the publisher does not use."
              runbook_url: docs/runbook.md#relaypinmismatch

  - name: "RelayAbsent: a sink that is gone while its publisher runs, but not a replaced pod"
    interval: 1m
    input_series:
      - {series: 'relay_build_info{job="shop",instance="a"}', values: 1x30}
      - {series: 'relay_parked_events{job="shop",instance="a",side="outbox",name="outbox"}', values: 0x30}
      - {series: 'relay_parked_events{job="shop",instance="b",side="sink",name="view"}', values: 0x5 stale}
      - {series: 'relay_parked_events{job="rolled",instance="a",side="sink",name="view"}', values: 0x5 stale}
      - {series: 'relay_parked_events{job="rolled",instance="b",side="sink",name="view"}', values: _x8 0x22}
    alert_rule_test:
      - {alertname: RelayAbsent, eval_time: 8m, exp_alerts: []}
      - alertname: RelayAbsent
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: critical, job: shop, side: sink, name: view}
            exp_annotations:
              summary: "shop: no relay reports for sink view."
              runbook_url: docs/runbook.md#relayabsent

  - name: "RelayAbsent: no relay has ever started"
    interval: 1m
    input_series: []
    alert_rule_test:
      - {alertname: RelayAbsent, eval_time: 4m, exp_alerts: []}
      - alertname: RelayAbsent
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "Any job: no relay reports."
              runbook_url: docs/runbook.md#relayabsent

  - name: "RelayStalled: one loop is enough"
    interval: 1m
    input_series:
      - {series: 'relay_last_cycle_timestamp_seconds{job="shop",instance="a",loop="publisher-1"}', values: 0x20}
      - {series: 'relay_last_cycle_timestamp_seconds{job="shop",instance="b",loop="publisher-1"}', values: 0+60x20}
      - {series: 'relay_last_cycle_timestamp_seconds{job="shop",instance="a",loop="publisher-2"}', values: 0+60x20}
    alert_rule_test:
      - {alertname: RelayStalled, eval_time: 3m, exp_alerts: []}
      - alertname: RelayStalled
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, job: shop, instance: a}
            exp_annotations:
              summary: "shop: a loop on a has not finished a step for 7m 0s."
              runbook_url: docs/runbook.md#relaystalled

  - name: "RelayOutage: not for a failover"
    interval: 1m
    input_series:
      - {series: 'relay_outage{job="down",instance="a",loop="publisher-1"}', values: 1x20}
      - {series: 'relay_outage{job="failover",instance="a",loop="publisher-1"}', values: 0 0 1 1 0x16}
    alert_rule_test:
      - {alertname: RelayOutage, eval_time: 3m, exp_alerts: []}
      - alertname: RelayOutage
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, job: down}
            exp_annotations:
              summary: "down: the relay is waiting for PostgreSQL, Kafka or something that a handler needs."
              runbook_url: docs/runbook.md#relayoutage

  - name: "RelaySinkUnassigned: a spare replica is fine"
    interval: 1m
    input_series:
      - {series: 'relay_sink_assigned_partitions{job="idle",instance="a",sink="view"}', values: 0x20}
      - {series: 'relay_sink_assigned_partitions{job="spare",instance="a",sink="view"}', values: 0x20}
      - {series: 'relay_sink_assigned_partitions{job="spare",instance="b",sink="view"}', values: 1x20}
    alert_rule_test:
      - {alertname: RelaySinkUnassigned, eval_time: 9m, exp_alerts: []}
      - alertname: RelaySinkUnassigned
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: critical, job: idle, sink: view}
            exp_annotations:
              summary: "idle: no replica of sink view reads any partition."
              runbook_url: docs/runbook.md#relaysinkunassigned

  - name: "RelayRebalanceStorm: needs both; three replicas see one rebalance, not three"
    interval: 1m
    input_series:
      - {series: 'relay_sink_rebalances_total{job="storm",instance="a",sink="view"}', values: 1x19 2 2 3 3 4x10}
      - {series: 'relay_sink_rebalances_total{job="harmless",instance="a",sink="view"}', values: 1x19 2 2 3 3 4x10}
      - {series: 'relay_sink_rebalances_total{job="two",instance="a",sink="view"}', values: 1x19 2 2 3x12}
      - {series: 'relay_sink_rebalances_total{job="one",instance="a",sink="view"}', values: 1x19 2x14}
      - {series: 'relay_sink_rebalances_total{job="one",instance="b",sink="view"}', values: 1x19 2x14}
      - {series: 'relay_sink_rebalances_total{job="one",instance="c",sink="view"}', values: 1x19 2x14}
      - {series: 'relay_sink_oldest_record_age_seconds{job="storm",instance="a",sink="view"}', values: 31x34}
      - {series: 'relay_sink_oldest_record_age_seconds{job="harmless",instance="a",sink="view"}', values: 29x34}
      - {series: 'relay_sink_oldest_record_age_seconds{job="two",instance="a",sink="view"}', values: 31x34}
      - {series: 'relay_sink_oldest_record_age_seconds{job="one",instance="a",sink="view"}', values: 31x34}
    alert_rule_test:
      - {alertname: RelayRebalanceStorm, eval_time: 23m, exp_alerts: []}
      - alertname: RelayRebalanceStorm
        eval_time: 26m
        exp_alerts:
          - exp_labels: {severity: warning, job: storm, sink: view}
            exp_annotations:
              summary: "storm: sink view keeps rebalancing and is falling behind."
              runbook_url: docs/runbook.md#relayrebalancestorm

  - name: "RelayPublisherSlowerAfterDeploy: needs a deploy, a doubling and a quarter of a second"
    interval: 1m
    input_series:
      - {series: 'relay_outbox_latency_seconds_bucket{job="slower",instance="a",outbox="outbox",le="0.1"}', values: 0+100x60 6000x29}
      - {series: 'relay_outbox_latency_seconds_bucket{job="slower",instance="a",outbox="outbox",le="0.25"}', values: 0+100x60 6000x29}
      - {series: 'relay_outbox_latency_seconds_bucket{job="slower",instance="a",outbox="outbox",le="2.5"}', values: 0+100x90}
      - {series: 'relay_outbox_latency_seconds_bucket{job="slower",instance="a",outbox="outbox",le="+Inf"}', values: 0+100x90}
      - {series: 'relay_start_timestamp_seconds{job="slower"}', values: 0x59 3600x30}
      - {series: 'relay_outbox_latency_seconds_bucket{job="no-deploy",instance="a",outbox="outbox",le="0.1"}', values: 0+100x60 6000x29}
      - {series: 'relay_outbox_latency_seconds_bucket{job="no-deploy",instance="a",outbox="outbox",le="0.25"}', values: 0+100x60 6000x29}
      - {series: 'relay_outbox_latency_seconds_bucket{job="no-deploy",instance="a",outbox="outbox",le="2.5"}', values: 0+100x90}
      - {series: 'relay_outbox_latency_seconds_bucket{job="no-deploy",instance="a",outbox="outbox",le="+Inf"}', values: 0+100x90}
      - {series: 'relay_start_timestamp_seconds{job="no-deploy"}', values: 0x90}
      - {series: 'relay_outbox_latency_seconds_bucket{job="always-slow",instance="a",outbox="outbox",le="0.1"}', values: 0x90}
      - {series: 'relay_outbox_latency_seconds_bucket{job="always-slow",instance="a",outbox="outbox",le="0.25"}', values: 0x90}
      - {series: 'relay_outbox_latency_seconds_bucket{job="always-slow",instance="a",outbox="outbox",le="2.5"}', values: 0+100x90}
      - {series: 'relay_outbox_latency_seconds_bucket{job="always-slow",instance="a",outbox="outbox",le="+Inf"}', values: 0+100x90}
      - {series: 'relay_start_timestamp_seconds{job="always-slow"}', values: 0x59 3600x30}
      - {series: 'relay_outbox_latency_seconds_bucket{job="still-fast",instance="a",outbox="outbox",le="0.1"}', values: 0+100x60 6000x29}
      - {series: 'relay_outbox_latency_seconds_bucket{job="still-fast",instance="a",outbox="outbox",le="0.25"}', values: 0+100x90}
      - {series: 'relay_outbox_latency_seconds_bucket{job="still-fast",instance="a",outbox="outbox",le="2.5"}', values: 0+100x90}
      - {series: 'relay_outbox_latency_seconds_bucket{job="still-fast",instance="a",outbox="outbox",le="+Inf"}', values: 0+100x90}
      - {series: 'relay_start_timestamp_seconds{job="still-fast"}', values: 0x59 3600x30}
    alert_rule_test:
      - {alertname: RelayPublisherSlowerAfterDeploy, eval_time: 65m, exp_alerts: []}
      - alertname: RelayPublisherSlowerAfterDeploy
        eval_time: 75m
        exp_alerts:
          - exp_labels: {severity: warning, job: slower, outbox: outbox}
            exp_annotations:
              summary: "slower: the p99 from insert to Kafka has doubled since a deploy."
              runbook_url: docs/runbook.md#relaypublisherslowerafterdeploy

  - name: "RelaySinkSlowerAfterDeploy: needs a deploy, a doubling and a quarter of a second"
    interval: 1m
    input_series:
      - {series: 'relay_sink_end_to_end_seconds_bucket{job="slower",instance="a",sink="view",le="0.1"}', values: 0+100x60 6000x29}
      - {series: 'relay_sink_end_to_end_seconds_bucket{job="slower",instance="a",sink="view",le="0.25"}', values: 0+100x60 6000x29}
      - {series: 'relay_sink_end_to_end_seconds_bucket{job="slower",instance="a",sink="view",le="2.5"}', values: 0+100x90}
      - {series: 'relay_sink_end_to_end_seconds_bucket{job="slower",instance="a",sink="view",le="+Inf"}', values: 0+100x90}
      - {series: 'relay_start_timestamp_seconds{job="slower"}', values: 0x59 3600x30}
      - {series: 'relay_sink_end_to_end_seconds_bucket{job="no-deploy",instance="a",sink="view",le="0.1"}', values: 0+100x60 6000x29}
      - {series: 'relay_sink_end_to_end_seconds_bucket{job="no-deploy",instance="a",sink="view",le="0.25"}', values: 0+100x60 6000x29}
      - {series: 'relay_sink_end_to_end_seconds_bucket{job="no-deploy",instance="a",sink="view",le="2.5"}', values: 0+100x90}
      - {series: 'relay_sink_end_to_end_seconds_bucket{job="no-deploy",instance="a",sink="view",le="+Inf"}', values: 0+100x90}
      - {series: 'relay_start_timestamp_seconds{job="no-deploy"}', values: 0x90}
      - {series: 'relay_sink_end_to_end_seconds_bucket{job="always-slow",instance="a",sink="view",le="0.1"}', values: 0x90}
      - {series: 'relay_sink_end_to_end_seconds_bucket{job="always-slow",instance="a",sink="view",le="0.25"}', values: 0x90}
      - {series: 'relay_sink_end_to_end_seconds_bucket{job="always-slow",instance="a",sink="view",le="2.5"}', values: 0+100x90}
      - {series: 'relay_sink_end_to_end_seconds_bucket{job="always-slow",instance="a",sink="view",le="+Inf"}', values: 0+100x90}
      - {series: 'relay_start_timestamp_seconds{job="always-slow"}', values: 0x59 3600x30}
      - {series: 'relay_sink_end_to_end_seconds_bucket{job="still-fast",instance="a",sink="view",le="0.1"}', values: 0+100x60 6000x29}
      - {series: 'relay_sink_end_to_end_seconds_bucket{job="still-fast",instance="a",sink="view",le="0.25"}', values: 0+100x90}
      - {series: 'relay_sink_end_to_end_seconds_bucket{job="still-fast",instance="a",sink="view",le="2.5"}', values: 0+100x90}
      - {series: 'relay_sink_end_to_end_seconds_bucket{job="still-fast",instance="a",sink="view",le="+Inf"}', values: 0+100x90}
      - {series: 'relay_start_timestamp_seconds{job="still-fast"}', values: 0x59 3600x30}
    alert_rule_test:
      - {alertname: RelaySinkSlowerAfterDeploy, eval_time: 65m, exp_alerts: []}
      - alertname: RelaySinkSlowerAfterDeploy
        eval_time: 75m
        exp_alerts:
          - exp_labels: {severity: warning, job: slower, sink: view}
            exp_annotations:
              summary: "slower: the end-to-end p99 of sink view has doubled since a deploy."
              runbook_url: docs/runbook.md#relaysinkslowerafterdeploy

  - name: "RelaySagaStuck: replicas count the same sagas"
    interval: 1m
    input_series:
      - {series: 'relay_saga_stuck{job="stuck",instance="a",saga="order"}', values: 0 0 3x5}
      - {series: 'relay_saga_stuck{job="stuck",instance="b",saga="order"}', values: 0 0 3x5}
      - {series: 'relay_saga_stuck{job="fine",instance="a",saga="order"}', values: 0x7}
    alert_rule_test:
      - {alertname: RelaySagaStuck, eval_time: 1m, exp_alerts: []}
      - alertname: RelaySagaStuck
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, job: stuck, saga: order}
            exp_annotations:
              summary: "stuck: 3 saga(s) of order wait for an operator."
              runbook_url: docs/runbook.md#relaysagastuck
