# Required. The model repository: s3://bucket/prefix, or s3://http(s)://host:port/bucket/prefix.
repository: ""
# Required. The MLflow server whose registry sync follows.
trackingUri: ""

# What to serve, as in a sync file:
#   churn: models:/churn@champion
#   helper: {model: "models:/helper@champion", config: {instances: 2}}
deployments: {}

# The image that deploy/Dockerfile builds. The tag's default is the chart's version.
image:
  repository: mlflow-triton
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

aws:
  region: us-east-1
  # A Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, unless the service account gives the pods an identity.
  existingSecret: ""

serviceAccount:
  annotations: {}

controlKey:
  # A Secret whose entry `key`, of letters and digits, opens Triton's load routes. Without it, the chart makes one.
  existingSecret: ""

# For every pod. Set the three ids to null where the cluster assigns them.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  seccompProfile: {type: RuntimeDefault}

triton:
  image: nvcr.io/nvidia/tritonserver:26.07-py3
  replicas: 2
  # For each pod.
  gpus: 0
  resources:
    requests: {cpu: "1", memory: 4Gi}
  # Requests pass through /dev/shm, which counts as the pod's memory.
  shmSize: 1Gi
  # The volume for the models' environments, such as {persistentVolumeClaim: {claimName: NAME}}. The default is an
  # emptyDir, in which each new pod builds them from the releases' locks.
  cache: {}
  extraArgs: []
  # Variables by name, such as PIP_INDEX_URL, each a value or {valueFrom: ...}. The models see them too.
  env: {}
  envFrom: []
  volumes: []
  volumeMounts: []
  # These pods only need to read the bucket. Either of these replaces aws.existingSecret for them.
  serviceAccountName: ""
  awsSecret: ""
  # How long a pod that is being removed goes on taking requests, while its address leaves the Services.
  drainSeconds: 15
  # Without a spare GPU for a new pod, set maxSurge to 0 and maxUnavailable to 1.
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 8
    cpuPercent: 70
    # Metrics of a HorizontalPodAutoscaler, in place of the CPU.
    metrics: []
  service:
    type: ClusterIP
    annotations: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

sidecar:
  intervalSeconds: 10
  # How long a new pod waits for a model that no ready pod serves.
  patienceSeconds: 300
  resources:
    requests: {cpu: 50m, memory: 256Mi}

sync:
  enabled: true
  intervalSeconds: 30
  # Whether to delete a deployment that is taken out of `deployments`.
  prune: false
  # Give the registry's credentials here, and MLFLOW_TRITON_WEBHOOK_SECRET for webhooks.
  env: {}
  envFrom: []
  volumes: []
  volumeMounts: []
  resources:
    requests: {cpu: 100m, memory: 512Mi}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

gateway:
  enabled: true
  replicas: 2
  # The deployment that answers at /invocations.
  model: ""
  # A Secret whose entry `token` callers must send as a bearer token.
  tokenSecret: ""
  env: {}
  envFrom: []
  resources:
    requests: {cpu: 250m, memory: 512Mi}
  drainSeconds: 5
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 8
    cpuPercent: 70
    metrics: []
  service:
    type: ClusterIP
    annotations: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

prometheus:
  # Whether the pods of Triton and sync have the annotations prometheus.io/scrape and prometheus.io/port.
  annotations: true
  # For the Prometheus Operator.
  podMonitor:
    enabled: false
    labels: {}
    interval: 15s
