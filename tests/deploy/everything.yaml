# Values that turn on whatever the defaults leave off.
image: {repository: example.com/kvrelay, tag: "1.0", cpuTag: 1.0-cpu}
imagePullSecrets: [{name: pull}]
model: {name: /models/mine, revision: "1234567", servedName: mine}
listenAddress: "::"
drainSeconds: 600
settings: {max_model_len: 4096, refuse_tcp: true}
frontend:
  service: {type: LoadBalancer, port: 80, annotations: {a: b}}
  settings: {max_pending: 2000000}
  podLabels: {team: inference}
  extraArgs: [--pool-wait-s, 2000000, --generation-config]
prefill:
  replicas: 0
  tensorParallelSize: 2
  hostCacheGb: 64
  settings: {refuse_tcp: false, gpu_memory_utilization: 0.85}
  nodeSelector: {pool: compute}
  tolerations: [{key: spot, operator: Exists}]
  resources:
    limits: {memory: 64Gi}
  priorityClassName: high
  runtimeClassName: nvidia
  extraInitContainers: [{name: check, image: example.com/check}]
  podAnnotations: {k8s.v1.cni.cncf.io/networks: rdma}
decode:
  replicas: 3
  tensorParallelSize: 4
  hostCacheGb: 0.5
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms: [{matchExpressions: [{key: pool, operator: In, values: [memory]}]}]
  topologySpreadConstraints:
    - {maxSkew: 1, topologyKey: topology.kubernetes.io/zone, whenUnsatisfiable: ScheduleAnyway}
  resourceClaims: [{name: channel, resourceClaimTemplateName: compute-domain}]
  extraEnv: [{name: NCCL_DEBUG, value: INFO}]
ucx: {UCX_NET_DEVICES: "mlx5_0:1", UCX_IB_GID_INDEX: 3}
rdma: {enabled: true}
nvlink: {enabled: true}
operator:
  autoscale: true
  settings: {gpu_budget: 16}
secrets:
  apiKey: "first,second"
  hubToken: "hf_token\n"
  tenants: [name=a key=third weight=3, name=b key=fourth]
redis: {bundled: false, externalUrl: "rediss://:p%40ss@redis.example.com:6380/2"}
modelCache: {type: claim, storageClass: shared}
extraVolumes: [{name: models, persistentVolumeClaim: {claimName: models}}]
extraVolumeMounts: [{name: models, mountPath: /models, readOnly: true}]
extraEnv: [{name: HF_HUB_OFFLINE, value: "1"}]
extraInitContainers:
  - {name: fetch, image: example.com/fetch, volumeMounts: [{name: cache, mountPath: /cache}]}
serviceAccount: {create: true, annotations: {example.com/role: reader}}
ingress:
  enabled: true
  className: public
  hosts: [{host: llm.example.com}, {paths: [{path: /, pathType: Exact}]}]
  tls: [{secretName: llm-tls, hosts: [llm.example.com]}]
podDisruptionBudget: {maxUnavailable: 25%}
networkPolicy:
  clients: [{podSelector: {matchLabels: {role: gateway}}}]
  scrapers: []
monitoring:
  serviceMonitor: {enabled: true, labels: {release: prometheus}}
  prometheusRule: {enabled: true, labels: {release: prometheus}}
  dashboard: {enabled: true}
  otlpEndpoint: http://collector:4318
