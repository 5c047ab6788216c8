# examples/torch/train_elastic.py, with the image of pytorch.Dockerfile, for a release named crossrep in the same namespace.
# It trains on while its pods are deleted, and takes any number of them from 2 up:
#   kubectl scale deployment/elastic --replicas 5
#
# To outlast the loss of all pods at once, mount a volume that they share, and add --checkpoint with its path.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: elastic
spec:
  replicas: 3
  selector:
    matchLabels: {app.kubernetes.io/name: elastic}
  # A pod counts as ready before it has the state, so a rollout gives it this long to get that.
  minReadySeconds: 30
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels: {app.kubernetes.io/name: elastic}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: member
          image: crossrep-pytorch:0.2.0
          # Python must be the first process, so that it gets the pod's SIGTERM.
          command: [python, /app/train_elastic.py, --steps=1000000, --log-every=20, --stay]
          env:
            - {name: CROSSREP_SERVER, value: "https://crossrep:7420"}
            - name: CROSSREP_ADVERTISE
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - {name: CROSSREP_DATA_PORTS, value: 7430-7439}
            - {name: CROSSREP_TLS_CA, value: /etc/crossrep/ca.crt}
            - {name: CROSSREP_TLS_CERT, value: /etc/crossrep/tls.crt}
            - {name: CROSSREP_TLS_KEY, value: /etc/crossrep/tls.key}
            - {name: CROSSREP_TOKEN_FILE, value: /etc/crossrep/token}
            - {name: OMP_NUM_THREADS, value: "1"}
            # PyTorch names its cache after the user, whom the image does not list.
            - {name: USER, value: crossrep}
          resources:
            requests: {cpu: 100m}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: credentials, mountPath: /etc/crossrep, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: credentials
          secret: {secretName: crossrep-client}
        - name: tmp
          emptyDir: {}
---
# An eviction, as from a node that is drained, leaves a member with the state.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: elastic
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: elastic}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: elastic
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: elastic}
  ingress:
    - ports: [{port: 7430, endPort: 7439}]
      from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: elastic}
