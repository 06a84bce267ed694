# Turns on everything that the chart can render.
database: {url: "postgresql://relay@db/orders"}
kafka:
  brokers: kafka:9092
  existingSecret: kafka-client
  secretProperties: {client.id: name}
settings:
  daemon: {grace: 0.5m}
  kafka:
    properties: {session.timeout.ms: 45000, socket.keepalive.enable: true}
  outbox: {batch_bytes: 4000000, drain_on_stop: 1500ms}
  sinks:
    stored: {topics: [orders], workers: 2, group_offsets: ignore}
    Billing_v2: {topics: [orders], static_membership: true, sql: bill.sql}
files:
  bill.sql: |
    INSERT INTO bills VALUES (%(event_id)s) -- {{ not a template }}
publisher: {replicas: 0, disruptionBudget: false}
sinks:
  stored:
    autoscaling: {enabled: true, partitions: 7, minReplicas: 5, maxReplicas: 20}
  Billing_v2:
    replicas: 3
    resources: {limits: {memory: 2Gi}}
workload:
  env: [{name: RELAY_LOG_LEVEL, value: info}]
  podLabels: {team: orders}
  nodeSelector: {pool: services}
  tolerations: [{key: spot, operator: Exists}]
image:
  pullSecrets: [{name: images}]
migration:
  database: {url: "postgresql://owner@db/orders"}
podMonitor: {enabled: true, labels: {release: monitoring}}
prometheusRule:
  enabled: true
  labels: {release: monitoring}
  alertLabels: {team: orders}
  publishObjective: 10
  sinkObjective: 600
  runbookUrl: https://wiki.example/relay
dashboard: {enabled: true, labels: {folder: orders}}
