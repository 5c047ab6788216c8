{{- $store := .Values.store | default dict }}
{{- if $store.size -}}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "crossrep.metadata" (list . "-store") | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [{{ $store.accessMode | default "ReadWriteOnce" }}]
  {{- with $store.storageClassName }}
  storageClassName: {{ . | quote }}
  {{- end }}
  resources:
    requests: {storage: {{ $store.size | quote }}}
{{- end }}
