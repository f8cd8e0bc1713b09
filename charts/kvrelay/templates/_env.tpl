{{- define "kvrelay.redisEnv" -}}
{{- if .Values.redis.bundled -}}
{{ include "kvrelay.secretEnv" (list . "REDIS_PASSWORD" "redis-password") }}
- name: KVRELAY_REDIS_URL
  value: redis://:$(REDIS_PASSWORD)@{{ include "kvrelay.name" . }}-redis:6379/0
{{- else -}}
{{ include "kvrelay.secretEnv" (list . "KVRELAY_REDIS_URL" "redis-url") }}
{{- end }}
{{- end }}

{{/* Helm reads every number as a float, and toString would write a large one as 1e+06. */}}
{{- define "kvrelay.text" -}}
{{ ternary . (toJson .) (kindIs "string" .) | quote }}
{{- end }}

{{/*
A service's variables. Takes the root context, the settings that the chart makes for it, and its
component. Settings from the values win over the chart's.
*/}}
{{- define "kvrelay.env" -}}
{{- $root := first . -}}
{{- $values := $root.Values -}}
{{- $own := get $values (last .) -}}
{{- $settings := dict "host" $values.listenAddress "port" 8000 -}}
{{- if ne (last .) "operator" -}}
  {{- $_ := set $settings "model" $values.model.name -}}
  {{- $_ = set $settings "revision" $values.model.revision -}}
  {{- $_ = set $settings "drain_timeout_s" $values.drainSeconds -}}
{{- end -}}
{{- range list (index . 1) $values.settings $own.settings -}}
  {{- range $name, $value := . -}}
    {{- $_ := set $settings $name $value -}}
  {{- end -}}
{{- end -}}
{{ include "kvrelay.redisEnv" $root }}
{{ include "kvrelay.secretEnv" (list $root "KVRELAY_CLUSTER_SECRET" "cluster-secret") }}
{{- if ne (last .) "operator" }}
{{ include "kvrelay.secretEnv" (list $root "HF_TOKEN" "hub-token") }}
{{- end }}
{{- range $name, $value := $settings }}
{{- if not (has (toJson $value) (list "null" "\"\"")) }}
- name: KVRELAY_{{ upper $name }}
  value: {{ include "kvrelay.text" $value }}
{{- end }}
{{- end }}
{{- with $values.monitoring.otlpEndpoint }}
- name: OTEL_EXPORTER_OTLP_ENDPOINT
  value: {{ quote . }}
{{- end }}
{{- with concat ($values.extraEnv | default list) ($own.extraEnv | default list) }}
{{ toYaml . }}
{{- end }}
{{- end }}
