{{/* Fits a text into a StatefulSet's name. One that had to change gets a hash, so that names stay distinct. */}}
{{- define "outbox-relay.name" -}}
{{- $plain := regexReplaceAll "[^a-z0-9]+" (lower .) "-" | trimAll "-" -}}
{{- if and (eq $plain .) (le (len .) 52) -}}
{{ . }}
{{- else -}}
{{ $plain | trunc 45 | trimSuffix "-" }}-{{ sha256sum . | trunc 6 }}
{{- end -}}
{{- end }}

{{- define "outbox-relay.fullname" -}}
{{ include "outbox-relay.name" (.Values.fullnameOverride | default (printf "%s-relay" .Release.Name)) }}
{{- end }}

{{- define "outbox-relay.labels" -}}
app.kubernetes.io/name: outbox-relay
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Takes root, name, and optionally labels and annotations. */}}
{{- define "outbox-relay.metadata" -}}
name: {{ .name | quote }}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- merge (dict) (.labels | default dict) (include "outbox-relay.labels" .root | fromYaml) | toYaml | nindent 2 }}
{{- with .annotations }}
annotations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
