{{- $cache := .Values.modelCache }}
{{- if and $cache.existingClaim (ne $cache.type "claim") }}
{{- fail "modelCache.existingClaim is used only with modelCache.type=claim" }}
{{- end }}
{{- if and (eq $cache.type "claim") (not $cache.existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "kvrelay.metadata" (list . "cache") | nindent 2 }}
spec:
  accessModes: {{ toJson $cache.accessModes }}
  {{- with $cache.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ quote $cache.size }}
{{- end }}
