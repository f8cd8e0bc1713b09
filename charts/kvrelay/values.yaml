# See docs/kubernetes.md, and examples/ for a CPU, an 8B and a 70B model.

image:
  # Build the images with `make image`, and push them where your cluster can pull them.
  repository: kvrelay
  # Default: the value of `device`, which is how `make image` tags them.
  tag: ""
  # The image of the pods that need no GPU. Default: the same as the workers'.
  cpuTag: ""
  pullPolicy: IfNotPresent
# For example: [{name: my-registry}]
imagePullSecrets: []
# The prefix of every object's name. Default: made from the release's name.
fullnameOverride: ""

model:
  # A Hugging Face name, or a folder in a volume (see extraVolumes).
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  # Pin a commit, or workers that start on different days may load different weights.
  revision: ""
  # The name in the API. Default: model.name.
  servedName: ""

# cuda or cpu. With cuda, each worker requests tensorParallelSize GPUs.
device: cuda
gpuResource: nvidia.com/gpu

# kvrelay's options for every service, with underscores: {max_model_len: 8192}.
# frontend, prefill, decode and operator each have `settings` too, which win over these.
settings:
  log_format: json

# How long a pod may take to download and load the model.
startupSeconds: 1800
# The longest that a pod which is told to stop goes on with its requests. It sets grace periods.
drainSeconds: 120
# "::" on a cluster whose pods have IPv6 addresses first.
listenAddress: 0.0.0.0

frontend:
  replicas: 2
  # {response_store_mb: 0} keeps the text of responses out of Redis.
  settings: {}
  service:
    type: ClusterIP
    port: 8000
    annotations: {}
  resources:
    # Default memory: twice the setting memory_budget_mb, and at least 384 MiB more than it.
    requests: {cpu: 500m}
  nodeSelector: {}
  tolerations: []
  # Default: prefer a node that has no frontend yet.
  affinity: {}
  topologySpreadConstraints: []
  priorityClassName: ""
  podAnnotations: {}
  podLabels: {}
  extraEnv: []
  # More of the command line, which wins over `settings`: [--max-pending, 4096].
  extraArgs: []
  extraInitContainers: []

prefill:
  # null starts one worker, and leaves the size to kubectl and the operator from then on.
  # A number is applied at install, and again only when it changes.
  replicas: null
  # The GPUs of one worker, all in one pod. The two pools may differ.
  tensorParallelSize: 1
  # Host memory for evicted KV blocks. It is added to the memory in `resources`.
  hostCacheGb: 0
  settings: {}
  # GPUs and the RDMA device are added to these.
  resources:
    requests: {cpu: "2", memory: 8Gi}
  nodeSelector: {}
  # With cuda, the taint named by gpuResource is tolerated as well.
  tolerations: []
  # Default: prefer a node that has a worker of the other pool.
  affinity: {}
  topologySpreadConstraints: []
  priorityClassName: ""
  runtimeClassName: ""
  # The pod's claims for dynamic resource allocation.
  resourceClaims: []
  podAnnotations: {}
  podLabels: {}
  extraEnv: []
  extraArgs: []
  extraInitContainers: []

# As for prefill.
decode:
  replicas: null
  tensorParallelSize: 1
  hostCacheGb: 0
  settings: {}
  resources:
    requests: {cpu: "2", memory: 8Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
  priorityClassName: ""
  runtimeClassName: ""
  resourceClaims: []
  podAnnotations: {}
  podLabels: {}
  extraEnv: []
  extraArgs: []
  extraInitContainers: []

# The size of /dev/shm in each worker, which its ranks and UCX use. It counts as the pod's memory.
sharedMemory: 8Gi
# UCX's variables for both pools: {UCX_NET_DEVICES: "mlx5_0:1"}.
ucx: {}

rdma:
  enabled: false
  # The name under which the RDMA device plugin offers its devices, and how many a worker takes.
  resource: rdma/ib
  count: 1
  # IPC_LOCK lifts the limit on pinned memory only for root. Set this to false if the nodes'
  # container runtime has no such limit (LimitMEMLOCK=infinity).
  runAsRoot: true

nvlink:
  # Lets workers on one node write into each other's GPUs. It makes them privileged, and shares the
  # node's PID and IPC namespaces with them.
  enabled: false

operator:
  # `kvrelay scale` needs the operator. `kubectl scale` does not.
  enabled: true
  # Size the pools from their load.
  autoscale: false
  # For example: {ttft_target_s: 1, token_gap_target_s: 0.05, max_decode: 8, gpu_budget: 12}
  settings: {}
  resources:
    requests: {cpu: 50m, memory: 256Mi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
  priorityClassName: ""
  podAnnotations: {}
  podLabels: {}
  extraEnv: []
  extraArgs: []
  extraInitContainers: []

# An empty secret is generated at install (but for hubToken), and kept by every upgrade.
secrets:
  # false lets anyone who reaches the frontend use every route.
  requireKeys: true
  apiKey: ""
  adminKey: ""
  # More keys, each as --tenant takes it: "name=search key=KEY weight=3 requests_per_min=600".
  tenants: []
  clusterSecret: ""
  hubToken: ""
  # A Secret of your own in place of the chart's. Tools that run `helm template` need one.
  # Its keys: cluster-secret; api-key and admin-key, with requireKeys; redis-password for the
  # bundled Redis, or else redis-url; and hub-token and tenants, if you need them.
  existingSecret: ""

redis:
  # false uses externalUrl, or redis-url in secrets.existingSecret.
  bundled: true
  # redis://[[user]:password@]host:port/db, or rediss:// for TLS.
  externalUrl: ""
  image: redis:7.2
  # Near this, request records and stored responses are dropped, and then sessions are refused.
  maxMemory: 512mb
  persistence:
    enabled: true
    size: 2Gi
    storageClass: ""
  resources:
    requests: {cpu: 100m, memory: 1Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
  priorityClassName: ""

modelCache:
  # emptyDir: each pod downloads the model.
  # claim: all pods share a volume, the chart's own or existingClaim.
  # hostPath: the pods of a node share a folder, which group 10001 must be able to write to.
  type: emptyDir
  existingClaim: ""
  size: 100Gi
  storageClass: ""
  accessModes: [ReadWriteMany]
  hostPath: /var/cache/kvrelay

# For frontends and workers.
extraVolumes: []
extraVolumeMounts: []
# They run before a component's own, and may mount `cache`, `tmp` and extraVolumes.
extraInitContainers: []
# For frontends, workers and the operator. A variable here replaces the chart's of that name, and
# is replaced by one in a component's own extraEnv.
extraEnv: []

# For frontends and workers, as when a cloud identity reads the model. The operator has its own.
serviceAccount:
  create: false
  # Default: the release's name with `create`, and else the namespace's default account.
  name: ""
  annotations: {}

ingress:
  enabled: false
  className: ""
  # Raise the controller's limits on a body's size and on a reply's time here.
  annotations: {}
  # For example: [{host: llm.example.com, paths: [{path: /, pathType: Prefix}]}].
  # The default path is /v1, which leaves out the page and /metrics.
  hosts: []
  # For example: [{secretName: llm-tls, hosts: [llm.example.com]}]
  tls: []

podDisruptionBudget:
  enabled: true
  # For frontends and for each pool.
  maxUnavailable: 1

networkPolicy:
  enabled: true
  # NetworkPolicy peers that may reach the API. Empty means anyone.
  clients: []
  # Peers that may scrape /metrics.
  scrapers:
    - namespaceSelector: {}

monitoring:
  # These two need the Prometheus Operator. `labels` are for its selectors.
  serviceMonitor:
    enabled: false
    interval: 15s
    labels: {}
  prometheusRule:
    enabled: false
    labels: {}
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard:
    enabled: false
    labels:
      grafana_dashboard: "1"
  # An OTLP/HTTP collector for traces: http://collector:4318.
  otlpEndpoint: ""
