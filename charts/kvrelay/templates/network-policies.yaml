{{- define "kvrelay.fromComponents" -}}
- from:
    - podSelector:
        {{- include "kvrelay.anyOf" . | nindent 8 }}
{{- end }}

{{- /* An empty `from` would admit everyone, so no scrapers means no rule. */}}
{{- define "kvrelay.fromScrapers" -}}
{{- with .Values.networkPolicy.scrapers -}}
- from: {{ toJson . }}
  ports: [{port: 8000}]
{{- end }}
{{- end }}

{{- if .Values.networkPolicy.enabled }}
{{- $policies := dict "frontend" (list "frontend") "workers" (list "prefill" "decode") }}
{{- if .Values.redis.bundled }}{{ $_ := set $policies "redis" (list "redis") }}{{ end }}
{{- if .Values.operator.enabled }}{{ $_ := set $policies "operator" (list "operator") }}{{ end }}
{{- range $policy, $components := $policies }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "kvrelay.metadata" (list $ $policy) | nindent 2 }}
spec:
  podSelector:
    {{- include "kvrelay.anyOf" (list $ $components) | nindent 4 }}
  policyTypes: [Ingress]
  ingress:
    {{- if eq $policy "workers" }}
    # Every port: UCX takes free ones. KV blocks are neither authenticated nor encrypted.
    {{- include "kvrelay.fromComponents" (list $ $components) | nindent 4 }}
    {{- include "kvrelay.fromComponents" (list $ (list "frontend" "operator")) | nindent 4 }}
      ports: [{port: 5555}]
    {{- include "kvrelay.fromScrapers" $ | nindent 4 }}
    {{- else if eq $policy "redis" }}
    {{- include "kvrelay.fromComponents" (list $ (list "frontend" "prefill" "decode" "operator")) | nindent 4 }}
      ports: [{port: 6379}]
    {{- else if eq $policy "operator" }}
    {{- include "kvrelay.fromScrapers" $ | default "[]" | nindent 4 }}
    {{- else if $.Values.networkPolicy.clients }}
    # A frontend's /metrics is on the API's port, so a scraper must be among the clients.
    - from: {{ toJson $.Values.networkPolicy.clients }}
      ports: [{port: 8000}]
    {{- include "kvrelay.fromComponents" (list $ (list "test")) | nindent 4 }}
      ports: [{port: 8000}]
    {{- else }}
    - ports: [{port: 8000}]
    {{- end }}
{{- end }}
{{- end }}
