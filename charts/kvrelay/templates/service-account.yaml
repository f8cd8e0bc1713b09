{{- $own := .Values.serviceAccount | default dict }}
{{- if $own.create }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "kvrelay.serviceAccountName" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "kvrelay.labels" (list . "serving") | nindent 4 }}
  {{- with $own.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
automountServiceAccountToken: false
{{- else if $own.annotations }}
{{- fail "serviceAccount.annotations needs serviceAccount.create=true" }}
{{- end }}
