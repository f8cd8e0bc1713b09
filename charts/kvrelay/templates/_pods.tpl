{{/* What the pods have in common. A template that takes a list takes the root context and a component. */}}

{{/*
A Deployment's metadata, and its spec up to the pod's own.

Others scale these Deployments too. An upgrade that set another size than theirs would undo it, or
fail on the conflict, so a size in the values counts only when it differs from the last one, which
the annotation records. Once the chart has set the field it must go on doing so: dropping it would
reset the size to one.
*/}}
{{- define "kvrelay.deploymentHead" -}}
{{- $root := first . -}}
{{- $own := get $root.Values (last .) -}}
{{- $live := lookup "apps/v1" "Deployment" $root.Release.Namespace (printf "%s-%s" (include "kvrelay.name" $root) (last .)) -}}
{{- $before := dig "metadata" "annotations" "kvrelay/replicas" "" $live -}}
{{- $asked := ternary "null" (int $own.replicas | toString) (kindIs "invalid" $own.replicas) -}}
{{- $managed := or $before (ne $asked "null") -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "kvrelay.metadata" . | nindent 2 }}
  {{- if $managed }}
  annotations:
    kvrelay/replicas: {{ $asked | quote }}
  {{- end }}
spec:
  {{- if $managed }}
  replicas: {{ ternary (dig "spec" "replicas" 1 $live) $asked (has $asked (list $before "null")) }}
  {{- end }}
  progressDeadlineSeconds: {{ add $root.Values.drainSeconds $root.Values.startupSeconds 600 }}
  selector:
    matchLabels:
      {{- include "kvrelay.selector" . | nindent 6 }}
{{- end }}

{{- define "kvrelay.podMetadata" -}}
{{- $own := get (first .).Values (last .) -}}
labels:
  {{- include "kvrelay.selector" . | nindent 2 }}
  kvrelay/metrics: "true"
  {{- with $own.podLabels }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
annotations:
  {{- include "kvrelay.secretChecksum" . | nindent 2 }}
  {{- with $own.podAnnotations }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{/* Takes the root context and a user id. */}}
{{- define "kvrelay.podBasics" -}}
# A Service named kvrelay would otherwise set KVRELAY_PORT=tcp://... in every container.
enableServiceLinks: false
{{- with (first .).Values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
securityContext:
  runAsNonRoot: true
  runAsUser: {{ last . }}
  runAsGroup: {{ last . }}
  fsGroup: {{ last . }}
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "kvrelay.confined" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
{{- end }}

{{/* Takes a component's values. */}}
{{- define "kvrelay.placement" -}}
{{- range $field, $value := pick . "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" "priorityClassName" "runtimeClassName" "resourceClaims" }}
{{- if $value }}
{{ $field }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{/* An affinity that prefers (podAffinity) or avoids (podAntiAffinity) a component's nodes. */}}
{{- define "kvrelay.preference" -}}
{{ index . 1 }}:
  preferredDuringSchedulingIgnoredDuringExecution:
    - weight: 100
      podAffinityTerm:
        topologyKey: kubernetes.io/hostname
        labelSelector:
          matchLabels:
            {{- include "kvrelay.selector" . | nindent 12 }}
{{- end }}

{{- define "kvrelay.initContainers" -}}
{{- $root := first . }}
{{- $shared := ternary list $root.Values.extraInitContainers (eq (last .) "operator") }}
{{- $extra := concat ($shared | default list) ((get $root.Values (last .)).extraInitContainers | default list) }}
{{- if or $root.Values.redis.bundled $extra }}
initContainers:
  {{- range $extra }}
  - {{ toJson . }}
  {{- end }}
  {{- if $root.Values.redis.bundled }}
  {{- include "kvrelay.waitForRedis" $root | nindent 2 }}
  {{- end }}
{{- end }}
{{- end }}

{{/* A service exits if Redis is not there, and would wait out a crash loop's back-off at install. */}}
{{- define "kvrelay.waitForRedis" -}}
- name: wait-for-redis
  image: {{ include "kvrelay.cpuImage" . }}
  imagePullPolicy: {{ .Values.image.pullPolicy }}
  command: [python, -c, {{ .Files.Get "scripts/wait_for_redis.py" | toJson }}]
  env:
    {{- include "kvrelay.redisEnv" . | nindent 4 }}
  resources:
    requests: {cpu: 50m, memory: 64Mi}
    limits: {cpu: "1", memory: 256Mi}
  securityContext:
    {{- include "kvrelay.confined" . | nindent 4 }}
{{- end }}

{{/* A container's arguments. YAML reads `8192` as a number, and Kubernetes takes only strings. */}}
{{- define "kvrelay.args" -}}
{{- $words := list (last .) }}
{{- range (get (first .).Values (last .)).extraArgs }}
{{- $words = append $words (ternary . (toJson .) (kindIs "string" .)) }}
{{- end }}
{{- toJson $words }}
{{- end }}

{{/* For frontends and workers, which never call the API server. Takes the root context. */}}
{{- define "kvrelay.serviceAccount" -}}
{{- with include "kvrelay.serviceAccountName" . -}}
serviceAccountName: {{ quote . }}
{{ end -}}
automountServiceAccountToken: false
{{- end }}

{{/* Takes the seconds that start-up may take, and the path that says whether the pod is ready. */}}
{{- define "kvrelay.probes" -}}
startupProbe:
  httpGet: {path: /health, port: http}
  periodSeconds: 5
  timeoutSeconds: 4
  failureThreshold: {{ div (add (first .) 4) 5 }}
readinessProbe:
  httpGet: {path: {{ last . }}, port: http}
  periodSeconds: 5
  timeoutSeconds: 4
livenessProbe:
  httpGet: {path: /health, port: http}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
{{- end }}

{{- define "kvrelay.modelMounts" -}}
- {name: cache, mountPath: /cache}
- {name: tmp, mountPath: /tmp}
{{- with .Values.extraVolumeMounts }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "kvrelay.modelVolumes" -}}
{{- $cache := .Values.modelCache -}}
- name: cache
  {{- if eq $cache.type "claim" }}
  persistentVolumeClaim:
    claimName: {{ $cache.existingClaim | default (printf "%s-cache" (include "kvrelay.name" .)) | quote }}
  {{- else if eq $cache.type "hostPath" }}
  hostPath: {path: {{ quote $cache.hostPath }}, type: Directory}
  {{- else }}
  emptyDir: {}
  {{- end }}
- name: tmp
  emptyDir: {}
{{- with .Values.extraVolumes }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* Takes a quantity of memory, such as 8Gi, and a number of GB. Gives their sum in Mi. */}}
{{- define "kvrelay.plusGb" -}}
{{- $text := toString (first .) -}}
{{- $unit := regexFind "[a-zA-Z]*$" $text -}}
{{- $units := dict "" 1 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 -}}
{{- if not (hasKey $units $unit) -}}
  {{- fail (printf "hostCacheGb cannot be added to the memory %s: give that in Mi or Gi" $text) -}}
{{- end -}}
{{- $bytes := addf (mulf (trimSuffix $unit $text) (get $units $unit)) (mulf (last .) 1e9) -}}
{{- printf "%dMi" (int64 (ceil (divf $bytes 1048576))) -}}
{{- end }}
