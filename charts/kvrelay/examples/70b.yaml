# Llama 3.3 70B on two nodes of eight 80 GB GPUs, four for each worker, with RDMA between them.
# The model is gated: add --set secrets.hubToken=...
model:
  name: meta-llama/Llama-3.3-70B-Instruct

settings:
  max_model_len: 32768
  # Show a broken RDMA set-up as an error, and not as slow answers.
  refuse_tcp: true

startupSeconds: 3600
drainSeconds: 300
sharedMemory: 16Gi

prefill:
  replicas: 2
  tensorParallelSize: 4
  resources:
    requests: {cpu: "16", memory: 192Gi}
decode:
  replicas: 2
  tensorParallelSize: 4
  resources:
    requests: {cpu: "16", memory: 192Gi}

rdma:
  enabled: true
  # Use the name that `kubectl describe node` shows.
  resource: rdma/ib

modelCache:
  type: claim
  size: 300Gi
