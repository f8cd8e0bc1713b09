{{- $secrets := .Values.secrets }}
{{- if and .Values.redis.bundled .Values.redis.externalUrl }}
{{- fail "redis.externalUrl is used only with redis.bundled=false" }}
{{- end }}
{{- if and (not $secrets.requireKeys) (or $secrets.apiKey $secrets.adminKey $secrets.tenants) }}
{{- fail "secrets.tenants, secrets.apiKey and secrets.adminKey are used only with secrets.requireKeys=true" }}
{{- end }}
{{- if $secrets.existingSecret }}
{{- if or $secrets.apiKey $secrets.adminKey $secrets.tenants $secrets.clusterSecret $secrets.hubToken .Values.redis.externalUrl }}
{{- fail "with secrets.existingSecret, the keys, the hub token and the Redis URL belong in that Secret" }}
{{- end }}
{{- else }}
{{- $values := include "kvrelay.secretValues" . | fromJson }}
{{- if not (or .Values.redis.bundled (get $values "redis-url")) }}
{{- fail "redis.bundled=false needs redis.externalUrl, or redis-url in secrets.existingSecret" }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "kvrelay.metadata" (list . "secrets") | nindent 2 }}
type: Opaque
data:
  {{- range $key, $value := $values }}
  {{ $key }}: {{ b64enc $value | quote }}
  {{- end }}
{{- end }}
