image:
  # No image is published: build deploy/Dockerfile and push it.
  repository: crossrep
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Flags of both `serve` and `worker`, as variables, such as CROSSREP_LOG_FORMAT: json. They override the chart's own.
env: {}

coordinator:
  # A second pod, which takes over if the first is lost. It needs the Role that the chart makes.
  standby: true
  # Flags of `serve`, such as CROSSREP_HEARTBEAT_TIMEOUT: 10s.
  env: {}
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 512Mi}
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

worker:
  # With autoscaling, an upgrade keeps the present number instead.
  replicas: 2
  # Flags of `worker`, such as CROSSREP_SLOTS: 4.
  env: {}
  # A worker sizes its threads, slots and memory by its limits. Requests that are not given equal them.
  resources:
    limits: {cpu: 1, memory: 2Gi}
  # How long a terminating worker may take to finish its runs and hand over its buffers.
  drainSeconds: 60
  # The pool shrinks by the workers that hold least, and not below what its buffers need. It needs that Role too.
  guardScaleDown: true
  # The disruption budget: how many workers may be evicted at once, or a percentage.
  maxUnavailable: 1
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  # One without a labelSelector applies to this release's workers.
  topologySpreadConstraints:
    - {topologyKey: kubernetes.io/hostname, maxSkew: 1, whenUnsatisfiable: ScheduleAnyway}

# Where names and background runs are durable. Give a bucket or a volume. With neither, they are only in memory.
store:
  # Such as s3://bucket/crossrep. Put its settings under `env`, such as AWS_ACCESS_KEY_ID: {secretKeyRef: {name: s3, key: id}}.
  url: ""
  # The size of a volume that the chart claims for the coordinator, such as 100Gi. It stays when the release is removed.
  size: ""
  storageClassName: ""
  # A claim of your own, in place of that.
  existingClaim: ""
  # The volume's. Only with ReadWriteMany is there a standby coordinator.
  accessMode: ReadWriteOnce

autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 8
  # As in a HorizontalPodAutoscaler. Unless one is for memory, the chart adds that at 70%.
  metrics:
    - type: Resource
      resource: {name: cpu, target: {type: Utilization, averageUtilization: 70}}

service:
  type: ClusterIP
  # For a LoadBalancer or a NodePort. With Cluster, the NetworkPolicy sees a node's address and not the client's.
  externalTrafficPolicy: Local
  annotations: {}

tls:
  # A Secret with ca.crt, tls.crt and tls.key. If empty, the chart makes an authority and certificates.
  existingSecret: ""
  # Host names and IP addresses, besides the Service's, for the certificate that the chart makes.
  extraNames: []
  # Clients need a certificate as well as a token.
  requireClientCert: false

tokens:
  # A Secret with the keys client and worker, each with one token to a line. If empty, the chart makes one.
  existingSecret: ""

# Those who share the pool, such as [{name: alice, slots: 16, memory: 8Gi}, {name: bob}]. The chart makes each a token, in a
# Secret of its own. `slots` and `memory` cap what an owner takes of all workers together.
owners: []

networkPolicy:
  enabled: true
  # The peers that may reach the coordinator and the workers: by default, the pods of the namespace.
  clients:
    - podSelector: {}
  # The peers that may read metrics: by default, the pods of all namespaces.
  scrapers:
    - namespaceSelector: {}

monitoring:
  # The prometheus.io annotations on each pod.
  scrapeAnnotations: true
  # A PodMonitor and a PrometheusRule. Both need the Prometheus Operator.
  podMonitor: false
  prometheusRule: false
  # A ConfigMap for Grafana's dashboard sidecar.
  grafanaDashboard: false
  # For those three, such as the label by which your Prometheus selects them.
  labels: {}
