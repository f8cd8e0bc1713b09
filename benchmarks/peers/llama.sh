#!/bin/sh
# llama.cpp's server on two cores, with 16 slots. A later flag wins over an earlier.
export LD_LIBRARY_PATH="$LLAMA_BIN${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
exec "$LLAMA_BIN/llama-server" --host 127.0.0.1 --port "$PORT" -t 2 -tb 2 -np 16 \
    -c $((16 * ${PEER_CONTEXT:-2048})) --no-kv-unified -fa on --cache-ram 0 --offline "$@"
