{{- $own := .Values.ingress | default dict }}
{{- if $own.enabled }}
{{- if not $own.hosts }}
{{- fail "ingress.enabled needs ingress.hosts, such as [{host: llm.example.com}]" }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "kvrelay.metadata" (list . "frontend") | nindent 2 }}
  {{- with $own.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  {{- with $own.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $own.tls }}
  tls: {{ toJson . }}
  {{- end }}
  rules:
    {{- range $own.hosts }}
    - http:
        paths:
          {{- range .paths | default (list (dict "path" "/v1")) }}
          - path: {{ quote .path }}
            pathType: {{ .pathType | default "Prefix" }}
            backend:
              service:
                name: {{ include "kvrelay.name" $ }}-frontend
                port: {name: http}
          {{- end }}
      {{- with .host }}
      host: {{ quote . }}
      {{- end }}
    {{- end }}
{{- end }}
