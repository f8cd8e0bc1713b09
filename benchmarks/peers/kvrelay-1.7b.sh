#!/bin/sh
# kvrelay with SmolLM2-1.7B-Instruct, and a KV pool small enough for three such servers on a host.
exec kvrelay up --port "$PORT" --model HuggingFaceTB/SmolLM2-1.7B-Instruct \
    --max-model-len "${PEER_CONTEXT:-2048}" "$@"
