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
component. Server-side apply refuses a name that comes twice, so only its last entry stays.
*/}}
{{- define "kvrelay.env" -}}
{{- $values := (first .).Values -}}
{{- $ours := include "kvrelay.chartEnv" . | fromYamlArray -}}
{{- $seen := dict -}}
{{- $kept := list -}}
{{- range concat $ours ($values.extraEnv | default list) ((get $values (last .)).extraEnv | default list) | reverse -}}
  {{- if not (hasKey $seen .name) -}}
    {{- $_ := set $seen .name true -}}
    {{- $kept = prepend $kept . -}}
  {{- end -}}
{{- end -}}
{{- toYaml $kept -}}
{{- end }}

{{/* The same without extraEnv. Settings from the values win over the chart's. */}}
{{- define "kvrelay.chartEnv" -}}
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
{{- if and (eq (last .) "frontend") $values.secrets.requireKeys }}
{{ include "kvrelay.secretEnv" (list $root "KVRELAY_API_KEY" "api-key") }}
{{ include "kvrelay.secretEnv" (list $root "KVRELAY_ADMIN_KEY" "admin-key") }}
{{ include "kvrelay.secretEnv" (list $root "KVRELAY_TENANT" "tenants") }}
{{- end }}
{{- if has (last .) (list "prefill" "decode") }}
- name: KVRELAY_ADVERTISE_HOST
  valueFrom:
    fieldRef: {fieldPath: status.podIP}
- name: KVRELAY_NODE
  valueFrom:
    fieldRef: {fieldPath: spec.nodeName}
{{- if $values.nvlink.enabled }}
- name: OWN_GPUS_FIRST
  value: "1"
{{- end }}
{{- range $name, $value := $values.ucx }}
- name: {{ $name }}
  value: {{ include "kvrelay.text" $value }}
{{- end }}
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
{{- end }}
