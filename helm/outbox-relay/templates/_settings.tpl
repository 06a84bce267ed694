{{/* Takes path and table. Helm's own toToml writes 45000 as 45000.0, which Kafka's clients refuse. */}}
{{- define "outbox-relay.toml" -}}
{{- $path := .path -}}
{{- range $key, $value := .table }}
{{- if not (or (kindIs "map" $value) (kindIs "invalid" $value)) }}
{{ toJson $key }} = {{ include "outbox-relay.tomlValue" $value }}
{{- end }}
{{- end }}
{{- range $key, $value := .table }}
{{- if kindIs "map" $value }}
{{- $inner := append $path (toJson $key) }}
[{{ join "." $inner }}]
{{- include "outbox-relay.toml" (dict "path" $inner "table" $value) }}
{{- end }}
{{- end }}
{{- end }}

{{/* JSON is TOML too, except for a table inside a list, such as an upsert's children. */}}
{{- define "outbox-relay.tomlValue" -}}
{{- $parts := list -}}
{{- if kindIs "map" . -}}
{{- range $key, $value := . -}}
{{- if not (kindIs "invalid" $value) -}}
{{- $parts = append $parts (printf "%s = %s" (toJson $key) (include "outbox-relay.tomlValue" $value)) -}}
{{- end -}}
{{- end -}}
{{ printf "{%s}" (join "," $parts) }}
{{- else if kindIs "slice" . -}}
{{- range . -}}
{{- $parts = append $parts (include "outbox-relay.tomlValue" .) -}}
{{- end -}}
[{{ join "," $parts }}]
{{- else -}}
{{ toJson . }}
{{- end -}}
{{- end }}

{{/* A ConfigMap's data. Takes root and settings. */}}
{{- define "outbox-relay.files" -}}
{{- $toml := include "outbox-relay.toml" (dict "path" list "table" .settings) | trim -}}
{{ merge (dict "relay.toml" $toml) .root.Values.files | toYaml }}
{{- end }}

{{- define "outbox-relay.daemonFiles" -}}
{{- $kafka := .Values.kafka -}}
{{- $files := dict -}}
{{- range $property, $key := $kafka.secretProperties -}}
{{- $_ := required "kafka.secretProperties needs kafka.existingSecret." $kafka.existingSecret -}}
{{- $_ := set $files $property (printf "/var/run/relay/kafka/%s" $key) -}}
{{- end -}}
{{- $brokers := required "Set kafka.brokers to HOST:PORT[,HOST:PORT...]." $kafka.brokers -}}
{{- $ours := dict "kafka" (dict "brokers" $brokers "property_files" $files) -}}
{{ include "outbox-relay.files" (dict "root" . "settings" (mergeOverwrite (deepCopy .Values.settings) $ours)) }}
{{- end }}

{{/* Whole seconds, rounded up, from a duration as the settings write it. */}}
{{- define "outbox-relay.seconds" -}}
{{- $units := dict "" 1 "ms" 0.001 "s" 1 "m" 60 "h" 3600 "d" 86400 "w" 604800 -}}
{{- $text := toString . -}}
{{ mulf (regexFind "^[0-9.]+" $text) (get $units (regexFind "[a-z]+$" $text)) | ceil | int }}
{{- end }}
