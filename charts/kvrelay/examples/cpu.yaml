# The default 135M model with no GPU. It fits a one-node cluster with 4 cores and 8 GiB.
device: cpu
sharedMemory: 64Mi
startupSeconds: 600

settings:
  # A worker with no CPU limit would otherwise start a thread for every core of the node.
  threads: 1
  # Four contexts of 8,192 tokens.
  kv_blocks: 2048

frontend:
  replicas: 1
  settings: {memory_budget_mb: 128}
  resources:
    requests: {cpu: 250m}
prefill:
  resources:
    requests: {cpu: "1", memory: 2Gi}
decode:
  resources:
    requests: {cpu: "1", memory: 2Gi}
