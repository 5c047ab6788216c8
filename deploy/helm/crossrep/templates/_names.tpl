{{/* Short enough that the coordinator's StatefulSet stays within its 52 characters. */}}
{{- define "crossrep.name" -}}
{{- $name := contains .Chart.Name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) }}
{{- $name | trunc 40 | trimSuffix "-" }}
{{- end }}

{{/* The name that the cluster's certificate must bear. It needs no knowledge of the cluster's domain. */}}
{{- define "crossrep.host" -}}
{{ include "crossrep.name" . }}.{{ .Release.Namespace }}.svc
{{- end }}

{{- define "crossrep.url" -}}
https://{{ include "crossrep.host" . }}:7420
{{- end }}

{{- define "crossrep.tlsSecret" -}}
{{ .Values.tls.existingSecret | default (printf "%s-tls" (include "crossrep.name" .)) }}
{{- end }}

{{- define "crossrep.tokensSecret" -}}
{{ .Values.tokens.existingSecret | default (printf "%s-tokens" (include "crossrep.name" .)) }}
{{- end }}

{{- define "crossrep.selector" -}}
app.kubernetes.io/name: crossrep
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "crossrep.labels" -}}
{{ include "crossrep.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end }}

{{/* An object's metadata. Takes the root and a suffix for the name. */}}
{{- define "crossrep.metadata" -}}
{{- $root := first . -}}
name: {{ include "crossrep.name" $root }}{{ last . }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "crossrep.labels" $root | nindent 2 }}
{{- end }}

{{/* The Lease's name, or nothing if there is no standby. `--reuse-values` leaves a new value unset, which counts as true. */}}
{{- define "crossrep.lease" -}}
{{- $canShare := or (not (include "crossrep.storeClaim" .)) (eq (dig "store" "accessMode" "" .Values.AsMap) "ReadWriteMany") -}}
{{ if and $canShare (ne (toString .Values.coordinator.standby) "false") }}{{ include "crossrep.name" . }}-coordinator{{ end }}
{{- end }}

{{/* The claim of the store's volume, or nothing if there is none. */}}
{{- define "crossrep.storeClaim" -}}
{{- $store := .Values.store | default dict }}
{{- if gt (len (compact (list $store.url $store.size $store.existingClaim))) 1 }}
{{- fail "give only one of store.url, store.size and store.existingClaim" }}
{{- end -}}
{{ if $store.size }}{{ include "crossrep.name" . }}-store{{ else }}{{ $store.existingClaim | default "" }}{{ end }}
{{- end }}

{{/* The workers' Deployment, or nothing if the coordinator leaves it alone. */}}
{{- define "crossrep.guardedDeployment" -}}
{{ if ne (toString .Values.worker.guardScaleDown) "false" }}{{ include "crossrep.name" . }}-worker{{ end }}
{{- end }}
