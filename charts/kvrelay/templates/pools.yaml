{{- $values := .Values }}
{{- $cuda := eq $values.device "cuda" }}
{{- if and $values.nvlink.enabled (not $cuda) }}
{{- fail "nvlink.enabled needs device=cuda" }}
{{- end }}
{{- range $pool, $other := dict "prefill" "decode" "decode" "prefill" }}
{{- $this := list $ $pool }}
{{- $own := deepCopy (get $values $pool) }}

{{- $devices := dict }}
{{- if $cuda }}
  {{- $_ := set $devices $values.gpuResource (int $own.tensorParallelSize) }}
  {{- $_ = set $own "tolerations" (append ($own.tolerations | default list) (dict "key" $values.gpuResource "operator" "Exists" "effect" "NoSchedule")) }}
{{- end }}
{{- if $values.rdma.enabled }}
  {{- $_ := set $devices $values.rdma.resource (int $values.rdma.count) }}
{{- end }}
{{- $resources := $own.resources | default dict }}
{{- range $side := list "requests" "limits" }}
  {{- if hasKey (get $resources $side | default dict) $values.gpuResource }}
    {{- fail (printf "%s.resources names %s: set %s.tensorParallelSize for more GPUs in a worker, or %s.replicas for more workers" $pool $values.gpuResource $pool $pool) }}
  {{- end }}
  {{- $memory := (get $resources $side | default dict).memory }}
  {{- if and $own.hostCacheGb (or $memory (and (eq $side "requests") (not ($resources.limits).memory))) }}
    {{- $sum := include "kvrelay.plusGb" (list ($memory | default 0) $own.hostCacheGb) }}
    {{- $_ := set $resources $side (set (get $resources $side | default dict) "memory" $sum) }}
  {{- end }}
  {{- with merge (get $resources $side | default dict) $devices }}
    {{- $_ := set $resources $side . }}
  {{- end }}
{{- end }}
{{- range $own.resourceClaims }}
  {{- $_ := set $resources "claims" (append ($resources.claims | default list) (pick . "name")) }}
{{- end }}
{{- if not $own.affinity }}
  {{- $_ := set $own "affinity" (include "kvrelay.preference" (list $ "podAffinity" $other) | fromYaml) }}
{{- end }}
{{- $settings := dict "control_port" 5555 "device" $values.device "tensor_parallel_size" $own.tensorParallelSize "host_cache_gb" ($own.hostCacheGb | default "") }}
---
{{ include "kvrelay.deploymentHead" $this }}
  # An old worker goes before its successor comes, so a rollout needs no spare GPU.
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    metadata:
      {{- include "kvrelay.podMetadata" $this | nindent 6 }}
    spec:
      {{- include "kvrelay.podBasics" (list $ 10001) | nindent 6 }}
      {{- include "kvrelay.serviceAccount" $ | nindent 6 }}
      # The drain, and time to hand back what is left.
      terminationGracePeriodSeconds: {{ add $values.drainSeconds 15 }}
      {{- if $values.nvlink.enabled }}
      hostPID: true
      hostIPC: true
      {{- end }}
      {{- include "kvrelay.placement" $own | trim | nindent 6 }}
      {{- include "kvrelay.initContainers" $this | trim | nindent 6 }}
      containers:
        - name: {{ $pool }}
          image: {{ include "kvrelay.workerImage" $ }}
          imagePullPolicy: {{ $values.image.pullPolicy }}
          args: {{ include "kvrelay.args" $this }}
          env:
            {{- include "kvrelay.env" (list $ $settings $pool) | nindent 12 }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: control, containerPort: 5555}
          {{- include "kvrelay.probes" (list $values.startupSeconds "/ready") | nindent 10 }}
          resources: {{ toJson $resources }}
          securityContext:
            readOnlyRootFilesystem: true
            {{- if $values.nvlink.enabled }}
            privileged: true
            {{- else }}
            allowPrivilegeEscalation: false
            {{- end }}
            capabilities:
              drop: [ALL]
              {{- if $values.rdma.enabled }}
              add: [IPC_LOCK]
              {{- end }}
            {{- if and $values.rdma.enabled $values.rdma.runAsRoot }}
            runAsNonRoot: false
            runAsUser: 0
            {{- end }}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            {{- include "kvrelay.modelMounts" $ | nindent 12 }}
      volumes:
        - name: shm
          {{- if $values.nvlink.enabled }}
          # UCX takes workers that share an IPC namespace to share this folder too.
          hostPath: {path: /dev/shm, type: Directory}
          {{- else }}
          emptyDir: {medium: Memory, sizeLimit: {{ quote $values.sharedMemory }}}
          {{- end }}
        {{- include "kvrelay.modelVolumes" $ | nindent 8 }}
{{- end }}
