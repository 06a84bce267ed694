{{/* A Deployment or StatefulSet and what goes with it. Takes root, role, args, own, static and workers. */}}
{{- define "outbox-relay.workload" -}}
{{- $root := .root -}}
{{- $name := include "outbox-relay.name" (printf "%s-%s" (include "outbox-relay.fullname" $root) .role) -}}
{{- $options := include "outbox-relay.options" . | fromYaml -}}
{{- $metadata := include "outbox-relay.metadata" (dict "root" $root "name" $name) -}}
{{- $selector := dict "outbox-relay/workload" $name -}}
{{- $kind := ternary "StatefulSet" "Deployment" .static -}}
{{- $scaling := $options.autoscaling | default dict }}
---
apiVersion: apps/v1
kind: {{ $kind }}
metadata:
  {{- $metadata | nindent 2 }}
spec:
  {{- if not $scaling.enabled }}
  replicas: {{ $options.replicas }}
  {{- end }}
  # Both servers can answer a moment before the daemon finds that a table does not fit, and exits.
  minReadySeconds: 10
  {{- if .static }}
  serviceName: {{ $name | quote }}
  # Members do not wait for one another, nor for an outage to end.
  podManagementPolicy: Parallel
  {{- else }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  {{- end }}
  selector:
    matchLabels: {{ toJson $selector }}
  template:
    metadata:
      labels:
        {{- $ours := printf "%s\n%s" (include "outbox-relay.labels" $root) (include "outbox-relay.podLabels" $root) | fromYaml }}
        {{- merge (dict) $selector $ours $options.podLabels | toYaml | nindent 8 }}
      annotations:
        {{- merge (include "outbox-relay.podAnnotations" $root | fromYaml) $options.podAnnotations | toYaml | nindent 8 }}
    spec:
      {{- include "outbox-relay.placement" (dict "root" $root "options" $options) | nindent 6 }}
      terminationGracePeriodSeconds: {{ include "outbox-relay.gracePeriod" $root }}
      containers:
        - readinessProbe:
            httpGet: {path: /readyz, port: {{ $root.Values.http.port }}}
            periodSeconds: 5
            timeoutSeconds: 5
          {{- include "outbox-relay.container" (dict "root" $root "options" $options "args" .args "listens" true "static" .static) | nindent 10 }}
      volumes:
        {{- include "outbox-relay.daemonVolumes" (dict "root" $root "options" $options) | nindent 8 }}
{{- if .static }}
---
apiVersion: v1
kind: Service
metadata:
  {{- $metadata | nindent 2 }}
spec:
  clusterIP: None
  selector: {{ toJson $selector }}
{{- end }}
{{- if $options.disruptionBudget }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- $metadata | nindent 2 }}
spec:
  maxUnavailable: 1
  # In an outage no pod is ready, which must not stop a node from draining.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{ toJson $selector }}
{{- end }}
{{- if $scaling.enabled }}
{{- $useful := max 1 (div $scaling.partitions .workers) }}
{{- $most := min $useful ($scaling.maxReplicas | default $useful) }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- $metadata | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: {{ $kind }}, name: {{ $name | quote }}}
  minReplicas: {{ min $most ($scaling.minReplicas | default 1) }}
  maxReplicas: {{ $most }}
  metrics:
    {{- with $scaling.metrics }}
    {{- toYaml . | nindent 4 }}
    {{- else }}
    - type: Resource
      resource: {name: cpu, target: {type: Utilization, averageUtilization: 70}}
    {{- end }}
  # Each change is a rebalance.
  behavior:
    scaleUp: {stabilizationWindowSeconds: 120}
    scaleDown: {stabilizationWindowSeconds: 900}
{{- end }}
{{- end }}
