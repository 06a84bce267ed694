# One release serves one database. It needs `database` and `kafka.brokers`.

# Replaces RELEASE-relay at the start of every object's name.
fullnameOverride: ""

image:
  repository: outbox-relay
  # Empty: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

database:
  # A Secret that holds the URL under `key`. It is mounted as a file, and read again for each connection.
  existingSecret: ""
  key: url
  # Or the URL itself, for which the chart makes a Secret.
  url: ""

kafka:
  brokers: ""
  # Mounted at /var/run/relay/kafka, so settings can name its certificates and keys by path.
  existingSecret: ""
  # Client properties whose values are in that Secret, such as {sasl.password: password}.
  secretProperties: {}

# The settings file, in YAML. Each entry of `sinks` gets a Deployment, or with static_membership a
# StatefulSet. With outbox.enabled false there is no publisher. For example:
#   sinks:
#     payments:
#       topics: [outbox.event.payment]
#       group_offsets: ignore   # the database's offsets always win over the consumer group's
settings:
  daemon:
    grace: 20s

# Files to put beside the settings file, by name: SQL or Python handlers.
files: {}

publisher:
  # `sidecar` leaves the container to an application's chart: see templates/_sidecar.tpl.
  mode: deployment
  # `run` also runs the sinks and sagas in the publisher's container, and sinks get no workloads.
  command: publish
  # Any key of `workload` may be repeated here.

# Any key of `workload`, by the sink's name in settings.sinks. Also:
#   autoscaling:
#     enabled: true
#     partitions: 12      # of the sink's topics; caps the replicas at partitions / workers
#     minReplicas: 2
#     maxReplicas: 20
#     metrics: []         # as in a HorizontalPodAutoscaler; empty: 70% of the processor request
sinks: {}

# What the publisher and each sink start from. Tables are merged, and lists are replaced.
workload:
  replicas: 2
  disruptionBudget: true
  resources:
    requests: {cpu: 250m, memory: 256Mi}
    limits: {memory: 1Gi}
  env: []
  # Names of Secrets. Each is mounted at /var/run/relay/secrets/NAME, with a file for each of its keys.
  secrets: []
  podLabels: {}
  podAnnotations: {}
  serviceAccountName: ""
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []

securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}

http:
  # "[::]" in an IPv6 cluster.
  host: 0.0.0.0
  port: 9470

# Runs `relay migrate` before each install and upgrade. Any key of `workload` may be repeated here.
migration:
  enabled: true
  # The credentials of the tables' owner. Empty: those of `database`.
  database:
    existingSecret: ""
    key: url
    url: ""

podMonitor:
  enabled: false
  labels: {}
  interval: 15s

prometheusRule:
  enabled: false
  labels: {}
  # Added to every alert, for routing.
  alertLabels: {}
  # The oldest age that is acceptable, in seconds.
  publishObjective: 60
  sinkObjective: 60
  # Where your copy of the runbook is.
  runbookUrl: docs/runbook.md

# A ConfigMap for Grafana's sidecar. It shows every release, so one release is enough to bring it.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"
  annotations: {}
