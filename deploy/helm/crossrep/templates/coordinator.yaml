{{- /* A Deployment would start a deleted pod's successor while that pod still runs. A StatefulSet never does. */ -}}
{{- $lease := include "crossrep.lease" . }}
{{- $claim := include "crossrep.storeClaim" . }}
{{- $guarded := include "crossrep.guardedDeployment" . }}
{{- $account := or $lease $guarded | empty | ternary "" (printf "%s-coordinator" (include "crossrep.name" .)) -}}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "crossrep.metadata" (list . "-coordinator") | nindent 2 }}
spec:
  replicas: {{ empty $lease | ternary 1 2 }}
  serviceName: {{ include "crossrep.name" . }}
  {{- /* With the default policy, no upgrade or rollback replaces a pod that never became ready. */}}
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "crossrep.selector" . | nindent 6 }}
      app.kubernetes.io/component: coordinator
  template:
    metadata:
      {{- include "crossrep.podMetadata" (list . "coordinator") | nindent 6 }}
    spec:
      {{- include "crossrep.podSpec" (list . $account "coordinator") | nindent 6 }}
      {{- if $lease }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "crossrep.selector" . | nindent 14 }}
              app.kubernetes.io/component: coordinator
      {{- end }}
      {{- /* What it has acknowledged is stored already, and its successor waits for it. */}}
      terminationGracePeriodSeconds: 5
      containers:
        - name: coordinator
          {{- include "crossrep.container" . | nindent 10 }}
          {{- if $claim }}
            - {name: store, mountPath: /var/lib/crossrep}
          {{- end }}
          args: [serve, --workers=0]
          env:
            {{- $shared := include "crossrep.serverVariables" . | fromYaml }}
            {{- /* For some seconds the Service may still send workers to the old pod. */}}
            {{- $own := dict "CROSSREP_LISTEN" "0.0.0.0:7420" "CROSSREP_WARM_UP" "30s" }}
            {{- with $lease }}{{ $_ := set $own "CROSSREP_LEASE" . }}{{ end }}
            {{- with dig "store" "url" "" .Values.AsMap }}{{ $_ := set $own "CROSSREP_STORE" . }}{{ end }}
            {{- if $claim }}{{ $_ := set $own "CROSSREP_STORE" "/var/lib/crossrep/store" }}{{ end }}
            {{- with $guarded }}{{ $_ := set $own "CROSSREP_WORKER_DEPLOYMENT" . }}{{ end }}
            {{- with include "crossrep.caps" (list . "slots") }}{{ $_ := set $own "CROSSREP_OWNER_SLOTS" . }}{{ end }}
            {{- with include "crossrep.caps" (list . "memory") }}{{ $_ := set $own "CROSSREP_OWNER_MEMORY" . }}{{ end }}
            {{- include "crossrep.env" (list $shared $own .Values.env .Values.coordinator.env) | trim | nindent 12 }}
          ports:
            - {name: grpc, containerPort: 7420}
            - {name: metrics, containerPort: 7429}
          {{- include "crossrep.probes" . | nindent 10 }}
          resources:
            {{- toYaml .Values.coordinator.resources | nindent 12 }}
      {{- include "crossrep.volumes" . | nindent 6 }}
      {{- with $claim }}
        - name: store
          persistentVolumeClaim: {claimName: {{ . | quote }}}
      {{- end }}
