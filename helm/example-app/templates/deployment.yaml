{{- $relay := index .Subcharts "outbox-relay" -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name | quote }}
spec:
  replicas: 2
  selector:
    matchLabels:
      app: {{ .Release.Name | quote }}
  template:
    metadata:
      labels:
        app: {{ .Release.Name | quote }}
        {{- include "outbox-relay.podLabels" $relay | nindent 8 }}
      annotations:
        {{- include "outbox-relay.podAnnotations" $relay | nindent 8 }}
    spec:
      terminationGracePeriodSeconds: {{ add .Values.gracePeriod (include "outbox-relay.gracePeriod" $relay) }}
      initContainers:
        {{- include "outbox-relay.sidecar" $relay | nindent 8 }}
      containers:
        - name: app
          image: {{ .Values.image | quote }}
          securityContext:
            {{- toYaml .Values.securityContext | nindent 12 }}
      volumes:
        {{- include "outbox-relay.volumes" $relay | nindent 8 }}
