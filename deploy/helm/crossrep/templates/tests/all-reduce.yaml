{{- /* Four replicas spread over the workers, so this needs the Service, TLS, the client token and the data ports. */ -}}
apiVersion: v1
kind: Pod
metadata:
  {{- include "crossrep.metadata" (list . "-test") | nindent 2 }}
    app.kubernetes.io/component: test
  annotations:
    helm.sh/hook: test
spec:
  {{- include "crossrep.podSpec" (list . "coordinator") | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: test
      {{- include "crossrep.container" . | nindent 6 }}
      args:
        - run
        - /usr/local/share/crossrep/all_reduce.txtpb
        - --server={{ include "crossrep.url" . }}
        - --wait-for-pool
        - --timeout=2m
      env:
        {{- $tls := include "crossrep.tlsVariables" . | fromYaml }}
        {{- $token := dict "CROSSREP_TOKEN_FILE" "/etc/crossrep/tokens/client" }}
        {{- include "crossrep.env" (list $tls $token) | trim | nindent 8 }}
      resources:
        limits: {cpu: 100m, memory: 128Mi}
  {{- include "crossrep.volumes" . | nindent 2 }}
