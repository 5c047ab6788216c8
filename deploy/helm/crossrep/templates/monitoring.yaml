{{- define "crossrep.monitoringMetadata" -}}
{{ include "crossrep.metadata" . }}
  {{- with (first .).Values.monitoring.labels }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{- if .Values.monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "crossrep.monitoringMetadata" (list . "") | nindent 2 }}
spec:
  {{- /* The job is then "crossrep", whatever the release's name. */}}
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      {{- include "crossrep.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
{{- end }}

{{- if .Values.monitoring.prometheusRule }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "crossrep.monitoringMetadata" (list . "") | nindent 2 }}
spec:
  {{- .Files.Get "monitoring/alerts.yaml" | required "monitoring/alerts.yaml is missing" | nindent 2 }}
{{- end }}

{{- if .Values.monitoring.grafanaDashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "crossrep.monitoringMetadata" (list . "-dashboard") | nindent 2 }}
    {{- if not (hasKey (.Values.monitoring.labels | default dict) "grafana_dashboard") }}
    grafana_dashboard: "1"
    {{- end }}
data:
  crossrep.json: |
    {{- .Files.Get "monitoring/dashboard.json" | required "monitoring/dashboard.json is missing" | nindent 4 }}
{{- end }}
