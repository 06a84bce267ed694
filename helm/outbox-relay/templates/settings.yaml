{{- $metadata := include "outbox-relay.metadata" (dict "root" . "name" (include "outbox-relay.fullname" .)) -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- $metadata | nindent 2 }}
data:
  {{- include "outbox-relay.daemonFiles" . | nindent 2 }}
{{- with .Values.database.url }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- $metadata | nindent 2 }}
data:
  url: {{ b64enc . | quote }}
{{- end }}
