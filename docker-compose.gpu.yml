# Both pools on NVIDIA GPUs: docker compose -f docker-compose.yml -f docker-compose.gpu.yml up

x-worker: &worker
  build:
    target: cuda
  # CUDA IPC, and so NVLink, works only between processes that share these two namespaces and see
  # each other's GPUs. Without it, KV blocks go through host memory and TCP.
  pid: host
  ipc: host
  deploy:
    resources:
      reservations:
        devices:
          - driver: nvidia
            count: all
            capabilities: [gpu]
  ulimits:
    memlock: -1

x-environment: &environment
  KVRELAY_GPU_MEMORY_UTILIZATION:
  KVRELAY_REFUSE_TCP:

services:
  prefill:
    <<: *worker
    image: kvrelay-prefill:cuda
    environment:
      <<: *environment
      KVRELAY_DEVICE: cuda:${PREFILL_GPU:-0}
      KVRELAY_TENSOR_PARALLEL_SIZE: ${KVRELAY_PREFILL_TENSOR_PARALLEL_SIZE:-${KVRELAY_TENSOR_PARALLEL_SIZE:-1}}

  decode:
    <<: *worker
    image: kvrelay-decode:cuda
    environment:
      <<: *environment
      # By default, the first GPU after prefill's.
      KVRELAY_DEVICE: cuda:${DECODE_GPU:-${KVRELAY_PREFILL_TENSOR_PARALLEL_SIZE:-${KVRELAY_TENSOR_PARALLEL_SIZE:-1}}}
      KVRELAY_TENSOR_PARALLEL_SIZE: ${KVRELAY_DECODE_TENSOR_PARALLEL_SIZE:-${KVRELAY_TENSOR_PARALLEL_SIZE:-1}}
