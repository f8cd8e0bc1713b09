#!/bin/sh
# vLLM's CPU backend on two cores, in float32. A later flag wins over an earlier.
export VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo
export VLLM_CPU_OMP_THREADS_BIND="${VLLM_CPU_OMP_THREADS_BIND:-0-1}" VLLM_CPU_KVCACHE_SPACE=2
export LD_PRELOAD="${PRELOAD_FOR_VLLM:-$LD_PRELOAD}"
exec "$VLLM" serve "${PEER_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}" \
    --host 127.0.0.1 --port "$PORT" --dtype float32 \
    --max-model-len "${PEER_CONTEXT:-2048}" --max-num-seqs 16 "$@"
