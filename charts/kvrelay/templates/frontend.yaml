{{- $this := list . "frontend" }}
{{- $own := .Values.frontend }}
{{- $unrouteSeconds := 5 }}
{{- $affinity := $own.affinity | default (include "kvrelay.preference" (list . "podAntiAffinity" "frontend") | fromYaml) }}
{{ include "kvrelay.deploymentHead" $this }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      {{- include "kvrelay.podMetadata" $this | nindent 6 }}
    spec:
      {{- include "kvrelay.podBasics" (list . 10001) | nindent 6 }}
      {{- include "kvrelay.serviceAccount" $ | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $unrouteSeconds .Values.drainSeconds 15 }}
      {{- include "kvrelay.placement" (set (deepCopy $own) "affinity" $affinity) | trim | nindent 6 }}
      {{- include "kvrelay.initContainers" $this | trim | nindent 6 }}
      containers:
        - name: frontend
          image: {{ include "kvrelay.cpuImage" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: {{ include "kvrelay.args" $this }}
          env:
            {{- include "kvrelay.env" (list . (dict "served_model_name" .Values.model.servedName) "frontend") | nindent 12 }}
          ports:
            - {name: http, containerPort: 8000}
          # Not /ready: while a pool is empty, requests should wait here and not be refused.
          {{- include "kvrelay.probes" (list .Values.startupSeconds "/health") | nindent 10 }}
          # SIGTERM closes the port, so it waits until the Service has stopped sending here.
          lifecycle:
            preStop:
              exec:
                command: [sleep, {{ quote $unrouteSeconds }}]
          {{- $budget := int (default 512 (default (.Values.settings).memory_budget_mb ($own.settings).memory_budget_mb)) }}
          {{- $needed := dict "memory" (printf "%dMi" (add $budget (max $budget 384))) }}
          resources: {{ toJson (merge (deepCopy (default dict $own.resources)) (dict "requests" $needed)) }}
          securityContext:
            {{- include "kvrelay.confined" . | nindent 12 }}
          volumeMounts:
            {{- include "kvrelay.modelMounts" . | nindent 12 }}
      volumes:
        {{- include "kvrelay.modelVolumes" . | nindent 8 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "kvrelay.metadata" $this | nindent 2 }}
  {{- with $own.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ $own.service.type }}
  selector:
    {{- include "kvrelay.selector" $this | nindent 4 }}
  ports:
    - {name: http, port: {{ $own.service.port }}, targetPort: http}
