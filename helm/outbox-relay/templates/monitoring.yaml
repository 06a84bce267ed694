{{- $name := include "outbox-relay.fullname" . }}
{{- if .Values.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "outbox-relay.metadata" (dict "root" . "name" $name "labels" .Values.podMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "outbox-relay.podLabels" . | nindent 6 }}
  podMetricsEndpoints:
    - port: relay-http
      path: /metrics
      interval: {{ .Values.podMonitor.interval }}
      relabelings:
        - {targetLabel: job, replacement: {{ $name | quote }}}
        # Lets the dashboard mark a rollout that keeps the relay's version.
        - targetLabel: revision
          separator: ""
          sourceLabels:
            - __meta_kubernetes_pod_label_pod_template_hash
            - __meta_kubernetes_pod_label_controller_revision_hash
{{- end }}

{{- if .Values.prometheusRule.enabled }}
{{- $own := .Values.prometheusRule }}
{{- $text := .Files.Get "files/alerts.yaml" }}
{{- $text = replace "{job!=\"\"}" (printf "{namespace=%q,job=%q}" .Release.Namespace $name) $text }}
{{- $text = regexReplaceAllLiteral "[0-9]+ # publish objective" $text (toJson $own.publishObjective) }}
{{- $text = regexReplaceAllLiteral "[0-9]+ # sink objective" $text (toJson $own.sinkObjective) }}
{{- $spec := fromYaml $text }}
{{- range (first $spec.groups).rules }}
{{- $_ := mergeOverwrite .labels $own.alertLabels }}
{{- $_ := set .annotations "runbook_url" (replace "docs/runbook.md" $own.runbookUrl .annotations.runbook_url) }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "outbox-relay.metadata" (dict "root" . "name" $name "labels" $own.labels) | nindent 2 }}
spec:
  {{- toYaml $spec | nindent 2 }}
{{- end }}

{{- if .Values.dashboard.enabled }}
{{- $own := .Values.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "outbox-relay.metadata" (dict "root" . "name" (printf "%s-dashboard" $name) "labels" $own.labels "annotations" $own.annotations) | nindent 2 }}
data:
  outbox-relay.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
