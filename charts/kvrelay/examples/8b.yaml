# Llama 3.1 8B on 80 GB GPUs, one for each worker, sized by the operator within eight GPUs.
# The model is gated: add --set secrets.hubToken=...
model:
  name: meta-llama/Llama-3.1-8B-Instruct

settings:
  max_model_len: 32768

prefill:
  resources:
    requests: {cpu: "4", memory: 32Gi}
decode:
  resources:
    requests: {cpu: "4", memory: 32Gi}

operator:
  autoscale: true
  settings:
    ttft_target_s: 1
    token_gap_target_s: 0.05
    max_prefill: 4
    max_decode: 6
    gpu_budget: 8

modelCache:
  type: claim
  size: 50Gi
