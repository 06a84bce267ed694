{{/* A hook runs before the release's own ConfigMap and Secret exist or change, so it brings its own. */}}
{{- if .Values.migration.enabled }}
{{- $name := printf "%s-migrate" (include "outbox-relay.fullname" .) }}
{{- $options := include "outbox-relay.options" (dict "root" . "own" .Values.migration) | fromYaml }}
{{- $settings := deepCopy .Values.settings }}
{{- $database := .Values.database }}
{{- if or .Values.migration.database.url .Values.migration.database.existingSecret }}
{{- $database = .Values.migration.database }}
{{- /* Nothing that carries the daemon's credentials may win over the Job's. */}}
{{- $_ := set $settings "database" (omit ($settings.database | default dict) "password_file" "password_command") }}
{{- $_ := set $options "env" .Values.migration.env }}
{{- end }}
{{- $hook := dict "helm.sh/hook" "pre-install,pre-upgrade" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
{{- $before := include "outbox-relay.metadata" (dict "root" . "name" $name "annotations" (merge (dict "helm.sh/hook-weight" "-1") $hook)) }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- $before | nindent 2 }}
data:
  {{- include "outbox-relay.files" (dict "root" . "settings" $settings) | nindent 2 }}
{{- with $database.url }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- $before | nindent 2 }}
data:
  url: {{ b64enc . | quote }}
{{- end }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "outbox-relay.metadata" (dict "root" . "name" $name "annotations" $hook) | nindent 2 }}
spec:
  backoffLimit: 4
  podFailurePolicy:
    rules:
      - action: FailJob
        onExitCodes: {containerName: relay, operator: In, values: [2, 78]}
  template:
    metadata:
      labels:
        {{- merge (include "outbox-relay.labels" . | fromYaml) $options.podLabels | toYaml | nindent 8 }}
      annotations: {{ toJson $options.podAnnotations }}
    spec:
      {{- include "outbox-relay.placement" (dict "root" . "options" $options) | nindent 6 }}
      restartPolicy: Never
      containers:
        - {{ include "outbox-relay.container" (dict "root" . "options" $options "args" (list "migrate")) | indent 10 | trim }}
      volumes:
        {{- include "outbox-relay.podVolumes" (dict "name" $name "database" $database "options" $options) | nindent 8 }}
{{- end }}
