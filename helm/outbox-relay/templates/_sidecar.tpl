{{/*
For an application's chart that depends on this one with publisher.mode set to sidecar. Each template takes
this chart's scope, (index .Subcharts "outbox-relay"). ../../example-app shows where they go.
*/}}

{{/*
An item of initContainers. It has no readiness or start-up probe: either would let an outage of Kafka take
the application down.
*/}}
{{- define "outbox-relay.sidecar" -}}
{{- if ne (lower .Values.publisher.mode) "sidecar" -}}
{{- fail "Set publisher.mode to sidecar to include outbox-relay.sidecar." -}}
{{- end -}}
{{- $options := include "outbox-relay.options" (dict "root" . "own" .Values.publisher) | fromYaml -}}
{{- $args := list (lower .Values.publisher.command) -}}
- restartPolicy: Always
  {{- include "outbox-relay.container" (dict "root" . "options" $options "args" $args "listens" true) | nindent 2 }}
{{- end }}

{{/* Items of the pod's volumes. */}}
{{- define "outbox-relay.volumes" -}}
{{- $options := include "outbox-relay.options" (dict "root" . "own" .Values.publisher) | fromYaml -}}
{{ include "outbox-relay.daemonVolumes" (dict "root" . "options" $options) }}
{{- end }}

{{/* The PodMonitor finds pods by this label. */}}
{{- define "outbox-relay.podLabels" -}}
outbox-relay/release: {{ include "outbox-relay.fullname" . | quote }}
{{- end }}

{{/* Rolls the pods when the settings change. */}}
{{- define "outbox-relay.podAnnotations" -}}
outbox-relay/settings: {{ include "outbox-relay.daemonFiles" . | sha256sum | quote }}
{{- end }}

{{/* The seconds that a stop may take: the drain, then the batch in hand, then time to exit. */}}
{{- define "outbox-relay.gracePeriod" -}}
{{- $grace := include "outbox-relay.seconds" (dig "daemon" "grace" 20 .Values.settings) -}}
{{- $drain := include "outbox-relay.seconds" (dig "outbox" "drain_on_stop" 0 .Values.settings) -}}
{{ add $grace $drain 10 }}
{{- end }}
