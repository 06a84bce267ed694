{{- $sinks := .Values.settings.sinks | default dict }}
{{- $publisher := .Values.publisher }}
{{- $together := eq (lower $publisher.command) "run" }}

{{- range $name, $_ := .Values.sinks }}
{{- if not (hasKey $sinks $name) }}
{{- fail (printf "sinks.%s has no settings.sinks.%s. Add it there, with its topics." $name $name) }}
{{- else if $together }}
{{- fail (printf "With publisher.command run, sinks have no workloads. Remove sinks.%s." $name) }}
{{- end }}
{{- end }}

{{- if and (eq (lower $publisher.mode) "deployment") (or $together (dig "outbox" "enabled" true .Values.settings)) }}
{{- include "outbox-relay.workload" (dict "root" . "role" "publisher" "args" (list (lower $publisher.command)) "own" $publisher "static" false) }}
{{- end }}

{{- range $name, $sink := $sinks }}
{{- $static := $sink.static_membership | default false }}
{{- $own := ternary $publisher (get $.Values.sinks $name) $together }}
{{- $mounted := (include "outbox-relay.options" (dict "root" $ "own" $own) | fromYaml).secrets | default list }}
{{- $webhook := $sink.webhook | default dict }}
{{- range $file := append (values ($webhook.header_files | default dict)) ($webhook.secret_file | default "") }}
{{- $secret := regexFind "^/var/run/relay/secrets/[^/]+" $file | trimPrefix "/var/run/relay/secrets/" }}
{{- if and $secret (not (has $secret $mounted)) }}
{{- fail (printf "Sink %s reads %s. Add %s to %s.secrets." $name $file $secret (ternary "publisher" (printf "sinks.%s" $name) $together)) }}
{{- end }}
{{- end }}
{{- if not $together }}
{{- include "outbox-relay.workload" (dict "root" $ "role" (printf "sink-%s" $name) "args" (list "sink" $name) "own" $own "static" $static "workers" ($sink.workers | default 1)) }}
{{- else if and $static (eq (lower $publisher.mode) "deployment") }}
{{- fail (printf "Sink %s has static_membership, which needs a StatefulSet. Set publisher.command to publish." $name) }}
{{- end }}
{{- end }}
