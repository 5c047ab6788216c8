apiVersion: v1
kind: Service
metadata:
  {{- include "crossrep.metadata" (list . "") | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "crossrep.selector" . | nindent 4 }}
    app.kubernetes.io/component: coordinator
  ports:
    {{- /* TLS ends in the coordinator, so a mesh must pass the bytes on as they are. */}}
    - {name: grpc, port: 7420, targetPort: grpc, appProtocol: tls}
