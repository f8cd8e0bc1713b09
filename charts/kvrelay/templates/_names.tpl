{{/* Short enough for the StatefulSet, whose name may have 52 characters. */}}
{{- define "kvrelay.name" -}}
{{- $name := ternary .Release.Name (printf "%s-kvrelay" .Release.Name) (contains "kvrelay" .Release.Name) -}}
{{- /* A release may be called 8b, but a Service's name must start with a letter. */ -}}
{{- if regexMatch "^[0-9]" $name -}}
{{- $name = printf "kvrelay-%s" .Release.Name -}}
{{- end -}}
{{- $name = .Values.fullnameOverride | default $name | replace "." "-" -}}
{{- if gt (len $name) 46 -}}
{{- $name = printf "%s-%s" (trunc 39 $name) (sha256sum $name | trunc 6) -}}
{{- end -}}
{{- $name -}}
{{- end }}

{{/* These three take a list: the root context and a component. */}}
{{- define "kvrelay.selector" -}}
app.kubernetes.io/name: kvrelay
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "kvrelay.labels" -}}
{{- $root := first . -}}
{{ include "kvrelay.selector" . }}
app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ $root.Release.Service }}
helm.sh/chart: {{ printf "%s-%s" $root.Chart.Name $root.Chart.Version | replace "+" "_" }}
{{- end }}

{{/* Ends in the labels, so that a caller can add more. */}}
{{- define "kvrelay.metadata" -}}
name: {{ include "kvrelay.name" (first .) }}-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "kvrelay.labels" . | nindent 2 }}
{{- end }}

{{/* A label selector for several components. Takes the root context and a list of them. */}}
{{- define "kvrelay.anyOf" -}}
matchLabels:
  app.kubernetes.io/name: kvrelay
  app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
matchExpressions:
  - key: app.kubernetes.io/component
    operator: In
    values: {{ last . | toJson }}
{{- end }}

{{/* Empty for the namespace's default account. */}}
{{- define "kvrelay.serviceAccountName" -}}
{{- $own := .Values.serviceAccount | default dict -}}
{{ $own.name | default (ternary "" (include "kvrelay.name" .) (not $own.create)) }}
{{- end }}

{{- define "kvrelay.workerImage" -}}
{{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Values.device) | quote }}
{{- end }}

{{- define "kvrelay.cpuImage" -}}
{{- $tag := .Values.image.cpuTag | default .Values.image.tag | default .Values.device -}}
{{ printf "%s:%s" .Values.image.repository $tag | quote }}
{{- end }}
