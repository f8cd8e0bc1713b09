{{- if .Values.podDisruptionBudget.enabled }}
{{- range list "frontend" "prefill" "decode" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "kvrelay.metadata" (list $ .) | nindent 2 }}
spec:
  maxUnavailable: {{ toJson $.Values.podDisruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "kvrelay.selector" (list $ .) | nindent 6 }}
{{- end }}
{{- end }}
