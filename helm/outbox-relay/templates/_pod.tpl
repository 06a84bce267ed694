{{/* `workload` under the given overrides, as YAML. Takes root and own. */}}
{{- define "outbox-relay.options" -}}
{{ mergeOverwrite (deepCopy .root.Values.workload) (deepCopy (.own | default dict)) | toYaml }}
{{- end }}

{{/* Takes root, options and args, and optionally listens and static. */}}
{{- define "outbox-relay.container" -}}
{{- $values := .root.Values -}}
name: relay
image: {{ printf "%s:%s" $values.image.repository ($values.image.tag | default .root.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $values.image.pullPolicy | lower | title | replace "Ifnotpresent" "IfNotPresent" }}
args: {{ toJson .args }}
env:
  - {name: RELAY_CONFIG, value: /etc/relay/relay.toml}
  - {name: RELAY_DATABASE_URL_FILE, value: /var/run/relay/database/url}
  {{- if .listens }}
  - {name: RELAY_HTTP_LISTEN, value: "{{ $values.http.host }}:{{ $values.http.port }}"}
  {{- end }}
  {{- if .static }}
  - name: RELAY_KAFKA_INSTANCE_ID
    valueFrom: {fieldRef: {fieldPath: metadata.name}}
  {{- end }}
  {{- with .options.env }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
volumeMounts:
  - {name: relay-settings, mountPath: /etc/relay, readOnly: true}
  - {name: relay-database, mountPath: /var/run/relay/database, readOnly: true}
  {{- if and .listens $values.kafka.existingSecret }}
  - {name: relay-kafka, mountPath: /var/run/relay/kafka, readOnly: true}
  {{- end }}
  {{- range $number, $secret := .options.secrets }}
  - {name: relay-secret-{{ $number }}, mountPath: /var/run/relay/secrets/{{ $secret }}, readOnly: true}
  {{- end }}
  - {name: relay-tmp, mountPath: /tmp}
securityContext:
  {{- toYaml $values.securityContext | nindent 2 }}
resources:
  {{- toYaml .options.resources | nindent 2 }}
terminationMessagePolicy: FallbackToLogsOnError
{{- if .listens }}
ports:
  - {name: relay-http, containerPort: {{ $values.http.port }}}
livenessProbe:
  httpGet: {path: /healthz, port: {{ $values.http.port }}}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
{{- end }}
{{- end }}

{{/* Takes the name of the chart's own ConfigMap and Secret, database, options, and optionally kafka. */}}
{{- define "outbox-relay.podVolumes" -}}
{{- if eq (empty .database.url) (empty .database.existingSecret) -}}
{{- fail "Set one of database.existingSecret and database.url." -}}
{{- end -}}
- name: relay-settings
  configMap: {name: {{ .name | quote }}}
- name: relay-database
  secret:
    secretName: {{ .database.existingSecret | default .name | quote }}
    items:
      - {key: {{ ternary "url" .database.key (empty .database.existingSecret) | quote }}, path: url}
{{- with .kafka }}
- name: relay-kafka
  secret: {secretName: {{ quote . }}}
{{- end }}
{{- range $number, $secret := .options.secrets }}
- name: relay-secret-{{ $number }}
  secret: {secretName: {{ quote $secret }}}
{{- end }}
- name: relay-tmp
  emptyDir: {sizeLimit: 64Mi}
{{- end }}

{{/* A daemon's volumes. Takes root and options. */}}
{{- define "outbox-relay.daemonVolumes" -}}
{{- $values := .root.Values -}}
{{- $name := include "outbox-relay.fullname" .root -}}
{{ include "outbox-relay.podVolumes" (dict "name" $name "database" $values.database "kafka" $values.kafka.existingSecret "options" .options) }}
{{- end }}

{{/* Takes root and options. */}}
{{- define "outbox-relay.placement" -}}
automountServiceAccountToken: false
enableServiceLinks: false
{{- with .root.Values.image.pullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- range $key := list "serviceAccountName" "priorityClassName" "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" }}
{{- with get $.options $key }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}
