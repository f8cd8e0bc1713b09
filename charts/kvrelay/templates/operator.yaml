{{- $own := .Values.operator }}
{{- if and $own.autoscale (not $own.enabled) }}
{{- fail "operator.autoscale needs operator.enabled=true" }}
{{- end }}
{{- if $own.enabled }}
{{- $this := list . "operator" }}
{{- $name := include "kvrelay.name" . }}
{{- $settings := dict "namespace" .Release.Namespace "autoscale" $own.autoscale }}
{{- range $pool := list "prefill" "decode" }}
  {{- $_ := set $settings (printf "%s_deployment" $pool) (printf "%s-%s" $name $pool) }}
  {{- $_ = set $settings (printf "%s_gpus" $pool) (get $.Values $pool).tensorParallelSize }}
{{- end }}
{{ include "kvrelay.deploymentHead" $this }}
  # Two operators would size the pools against each other.
  strategy:
    type: Recreate
  template:
    metadata:
      {{- include "kvrelay.podMetadata" $this | nindent 6 }}
    spec:
      {{- include "kvrelay.podBasics" (list . 10001) | nindent 6 }}
      serviceAccountName: {{ $name }}-operator
      {{- include "kvrelay.placement" $own | trim | nindent 6 }}
      {{- include "kvrelay.initContainers" $this | trim | nindent 6 }}
      containers:
        - name: operator
          image: {{ include "kvrelay.cpuImage" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: {{ include "kvrelay.args" $this }}
          env:
            {{- include "kvrelay.env" (list . $settings "operator") | nindent 12 }}
          ports:
            - {name: http, containerPort: 8000}
          {{- include "kvrelay.probes" (list 120 "/ready") | nindent 10 }}
          resources: {{ toJson $own.resources }}
          securityContext:
            {{- include "kvrelay.confined" . | nindent 12 }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp
          emptyDir: {}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "kvrelay.metadata" $this | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "kvrelay.metadata" $this | nindent 2 }}
rules:
  - apiGroups: [apps]
    resources: [deployments/scale]
    resourceNames: [{{ $name }}-prefill, {{ $name }}-decode]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "kvrelay.metadata" $this | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ $name }}-operator
subjects:
  - kind: ServiceAccount
    name: {{ $name }}-operator
    namespace: {{ .Release.Namespace | quote }}
{{- end }}
