{{- $own := .Values.redis }}
{{- if $own.bundled }}
{{- $this := list . "redis" }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "kvrelay.metadata" $this | nindent 2 }}
spec:
  replicas: 1
  serviceName: {{ include "kvrelay.name" . }}-redis
  selector:
    matchLabels:
      {{- include "kvrelay.selector" $this | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "kvrelay.selector" $this | nindent 8 }}
      annotations:
        {{- include "kvrelay.secretChecksum" $this | nindent 8 }}
    spec:
      {{- include "kvrelay.podBasics" (list . 999) | nindent 6 }}
      automountServiceAccountToken: false
      {{- include "kvrelay.placement" $own | trim | nindent 6 }}
      containers:
        - name: redis
          image: {{ quote $own.image }}
          command: [redis-server]
          args:
            - --dir
            - /data
            - --appendonly
            - {{ ternary "yes" "no" $own.persistence.enabled | quote }}
            # A Redis that forgot its last writes would take a session back to an earlier piece.
            - --appendfsync
            - always
            - --save
            - ""
            - --requirepass
            - $(REDISCLI_AUTH)
            - --maxmemory
            - {{ quote $own.maxMemory }}
            # kvrelay drops its own records to make room. Redis would drop idle sessions.
            - --maxmemory-policy
            - noeviction
          env:
            {{- include "kvrelay.secretEnv" (list . "REDISCLI_AUTH" "redis-password") | nindent 12 }}
          ports:
            - {name: redis, containerPort: 6379}
          startupProbe:
            tcpSocket: {port: redis}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            exec:
              command: [redis-cli, -e, ping]
            periodSeconds: 5
            timeoutSeconds: 4
          livenessProbe:
            tcpSocket: {port: redis}
            timeoutSeconds: 5
          resources: {{ toJson $own.resources }}
          securityContext:
            {{- include "kvrelay.confined" . | nindent 12 }}
          volumeMounts:
            - {name: data, mountPath: /data}
      {{- if not $own.persistence.enabled }}
      volumes:
        - name: data
          emptyDir: {}
      {{- end }}
  {{- if $own.persistence.enabled }}
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $own.persistence.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests:
            storage: {{ quote $own.persistence.size }}
  {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "kvrelay.metadata" $this | nindent 2 }}
spec:
  selector:
    {{- include "kvrelay.selector" $this | nindent 4 }}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
{{- end }}
