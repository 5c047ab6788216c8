{{- if .Values.networkPolicy.enabled -}}
{{- /* Egress stays open: workers connect to the data ports of embedded ranks, wherever those are. */ -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "crossrep.metadata" (list . "") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "crossrep.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- /* The coordinator's gRPC port, and a worker's gRPC and data ports. */}}
    - ports: [{port: 7420}, {port: 7421}, {port: 7422}]
      from:
        - podSelector:
            matchLabels:
              {{- include "crossrep.selector" . | nindent 14 }}
        {{- with .Values.networkPolicy.clients }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    {{- /* A rule with no peers would admit everybody. */}}
    {{- with .Values.networkPolicy.scrapers }}
    - ports: [{port: 7429}]
      from:
        {{- toYaml . | nindent 8 }}
    {{- end }}
{{- end }}
