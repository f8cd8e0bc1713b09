{{- define "kvrelay.secretName" -}}
{{ .Values.secrets.existingSecret | default (printf "%s-secrets" (include "kvrelay.name" .)) }}
{{- end }}

{{/*
The content of the chart's Secret, as JSON. Each value is the one given, else the one installed,
else a new one. The result is remembered, since every call would otherwise draw other values.
*/}}
{{- define "kvrelay.secretValues" -}}
{{- if not (hasKey .Values "resolvedSecrets") -}}
  {{- $resolved := dict -}}
  {{- if not .Values.secrets.existingSecret -}}
    {{- $installed := (lookup "v1" "Secret" .Release.Namespace (include "kvrelay.secretName" .)).data | default dict -}}
    {{- $given := dict "cluster-secret" .Values.secrets.clusterSecret "api-key" .Values.secrets.apiKey "admin-key" .Values.secrets.adminKey "redis-password" "" -}}
    {{- range $key, $value := $given -}}
      {{- $_ := set $resolved $key (trim $value | default (get $installed $key | b64dec) | default (randAlphaNum 40)) -}}
    {{- end -}}
    {{- with .Values.secrets.tenants -}}
      {{- $_ := set $resolved "tenants" (join "," .) -}}
    {{- end -}}
    {{- range $key, $value := dict "hub-token" .Values.secrets.hubToken "redis-url" .Values.redis.externalUrl -}}
      {{- with trim $value | default (get $installed $key | b64dec) -}}
        {{- $_ := set $resolved $key . -}}
      {{- end -}}
    {{- end -}}
  {{- end -}}
  {{- $_ := set .Values "resolvedSecrets" $resolved -}}
{{- end -}}
{{- toJson .Values.resolvedSecrets -}}
{{- end }}

{{/* One variable from the Secret. Takes the root context, the variable's name and the key. */}}
{{- define "kvrelay.secretEnv" -}}
- name: {{ index . 1 }}
  valueFrom:
    secretKeyRef:
      name: {{ include "kvrelay.secretName" (first .) | quote }}
      key: {{ last . }}
      {{- if has (last .) (list "hub-token" "tenants") }}
      optional: true
      {{- end }}
{{- end }}

{{/* Restarts a component when a secret that it reads changes, and only then. */}}
{{- define "kvrelay.secretChecksum" -}}
{{- $values := include "kvrelay.secretValues" (first .) | fromJson -}}
{{- if eq (last .) "redis" -}}
  {{- $values = pick $values "redis-password" -}}
{{- else if ne (last .) "frontend" -}}
  {{- $values = omit $values "api-key" "admin-key" "tenants" -}}
{{- end -}}
checksum/secrets: {{ toJson $values | sha256sum | quote }}
{{- end }}
