{{- /* The coordinator has none: with one pod it would block every node drain, and clients outlast its restart. */ -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "crossrep.metadata" (list . "-worker") | nindent 2 }}
spec:
  maxUnavailable: {{ .Values.worker.maxUnavailable }}
  {{- /* A worker that has never joined holds nothing. */}}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "crossrep.selector" . | nindent 6 }}
      app.kubernetes.io/component: worker
