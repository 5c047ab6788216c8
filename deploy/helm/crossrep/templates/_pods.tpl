{{/* The metadata of a pod. Takes the root, and "coordinator" or "worker". */}}
{{- define "crossrep.podMetadata" -}}
{{- $root := first . }}
{{- $values := get $root.Values (last .) -}}
{{- /* The chart's version is left out, so that a new chart alone restarts nothing. */ -}}
labels:
  {{- include "crossrep.selector" $root | nindent 2 }}
  app.kubernetes.io/component: {{ last . }}
  {{- with $values.podLabels }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- $annotations := dict }}
{{- if $root.Values.monitoring.scrapeAnnotations }}
{{- $annotations = dict "prometheus.io/scrape" "true" "prometheus.io/port" "7429" }}
{{- end }}
{{- with mergeOverwrite $annotations ($values.podAnnotations | default dict) }}
annotations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* What every pod's spec has. Takes the root, its service account if it needs one, and the component whose scheduling applies. */}}
{{- define "crossrep.podSpec" -}}
{{- $root := first . }}
{{- $values := get $root.Values (last .) -}}
{{- $account := eq (len .) 3 | ternary (index . 1) "" -}}
automountServiceAccountToken: {{ not (empty $account) }}
{{- with $account }}
serviceAccountName: {{ . }}
{{- end }}
{{- /* Their variables would start with CROSSREP_, as the flags' do. */}}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
  {{- if and (eq (last .) "coordinator") (include "crossrep.storeClaim" $root) }}
  {{- /* The image's group, so that it may write to the store's volume. */}}
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  {{- end }}
{{- with $root.Values.imagePullSecrets }}
imagePullSecrets:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- range $key := list "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
{{- with get $values $key }}
{{ dict $key . | toYaml }}
{{- end }}
{{- end }}
{{- end }}

{{/* What every container has. */}}
{{- define "crossrep.container" -}}
{{- $tag := .Values.image.tag | default .Chart.AppVersion -}}
image: {{ printf "%s:%s" .Values.image.repository (include "crossrep.text" $tag) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
  readOnlyRootFilesystem: true
{{- /* Without subPath, so that the files follow the Secrets. */}}
volumeMounts:
  - {name: tls, mountPath: /etc/crossrep/tls, readOnly: true}
  - {name: tokens, mountPath: /etc/crossrep/tokens, readOnly: true}
{{- end }}

{{- define "crossrep.volumes" -}}
volumes:
  - name: tls
    secret: {secretName: {{ include "crossrep.tlsSecret" . | quote }}}
  - name: tokens
    secret: {secretName: {{ include "crossrep.tokensSecret" . | quote }}}
{{- end }}

{{/* On the plain port, since the kubelet's gRPC probes cannot use TLS. The timeouts allow for a throttled CPU. */}}
{{- define "crossrep.probes" -}}
readinessProbe:
  httpGet: {path: /readyz, port: metrics}
  periodSeconds: 2
  timeoutSeconds: 5
livenessProbe:
  httpGet: {path: /livez, port: metrics}
  periodSeconds: 10
  timeoutSeconds: 5
{{- end }}

{{- define "crossrep.tlsVariables" -}}
CROSSREP_TLS_CA: /etc/crossrep/tls/ca.crt
CROSSREP_TLS_CERT: /etc/crossrep/tls/tls.crt
CROSSREP_TLS_KEY: /etc/crossrep/tls/tls.key
{{- end }}

{{- define "crossrep.serverVariables" -}}
{{ include "crossrep.tlsVariables" . }}
CROSSREP_TLS_NAME: {{ include "crossrep.host" . }}
CROSSREP_REQUIRE_CLIENT_CERT: {{ .Values.tls.requireClientCert | default false }}
CROSSREP_CLIENT_TOKEN_FILE: /etc/crossrep/tokens/client
CROSSREP_WORKER_TOKEN_FILE: /etc/crossrep/tokens/worker
CROSSREP_METRICS_LISTEN: 0.0.0.0:7429
CROSSREP_SERVER: {{ include "crossrep.url" . }}
{{- /* For `kubectl exec POD -- crossrep status` and `drain`. */}}
CROSSREP_TOKEN_FILE: /etc/crossrep/tokens/worker
{{- end }}

{{/* The owners' caps, as the value of a flag. Takes the root, and "slots" or "memory". */}}
{{- define "crossrep.caps" -}}
{{- $caps := list }}
{{- range $owner := (first $).Values.owners }}
{{- if hasKey $owner (last $) }}
{{- $caps = append $caps (printf "%s=%s" $owner.name (include "crossrep.text" (get $owner (last $)))) }}
{{- end }}
{{- end }}
{{- join "," $caps }}
{{- end }}

{{/* Entries of `env` from a list of maps, of which the later win. Kubernetes refuses a name that comes twice. */}}
{{- define "crossrep.env" -}}
{{- $all := dict }}
{{- range . }}
{{- range $name, $value := . }}
{{- $_ := set $all $name $value }}
{{- end }}
{{- end }}
{{- range $name, $value := $all }}
- name: {{ $name | quote }}
  {{- if kindIs "map" $value }}
  valueFrom: {{ toJson $value }}
  {{- else }}
  value: {{ include "crossrep.text" $value | quote }}
  {{- end }}
{{- end }}
{{- end }}

{{/* A scalar as text. `toString` would write a large integer with an exponent. */}}
{{- define "crossrep.text" -}}
{{ kindIs "string" . | ternary . (toJson .) }}
{{- end }}
