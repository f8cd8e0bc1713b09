apiVersion: v1
kind: Pod
metadata:
  {{- include "kvrelay.metadata" (list . "test") | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "kvrelay.podBasics" (list . 10001) | nindent 2 }}
  automountServiceAccountToken: false
  restartPolicy: Never
  {{- include "kvrelay.placement" (pick .Values.frontend "nodeSelector" "tolerations") | trim | nindent 2 }}
  containers:
    - name: test
      image: {{ include "kvrelay.cpuImage" . }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      command: [python, -c, {{ .Files.Get "scripts/ask.py" | toJson }}]
      env:
        - name: URL
          value: http://{{ include "kvrelay.name" . }}-frontend:{{ .Values.frontend.service.port }}
        {{- if .Values.secrets.requireKeys }}
        {{- include "kvrelay.secretEnv" (list . "API_KEYS" "api-key") | nindent 8 }}
        {{- end }}
      resources:
        requests: {cpu: 50m, memory: 64Mi}
        limits: {cpu: "1", memory: 256Mi}
      securityContext:
        {{- include "kvrelay.confined" . | nindent 8 }}
