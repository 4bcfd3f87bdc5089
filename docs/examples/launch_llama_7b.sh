#!/bin/bash
# Starts one of the 128 nodes that train llama_7b.py. Its arguments go to that program.
exec torchrun --nnodes 128 --nproc-per-node 8 --node-rank "${NODE_RANK:-0}" \
  --master-addr "${MASTER_ADDR:-127.0.0.1}" --master-port "${MASTER_PORT:-29500}" \
  "$(dirname "$0")/llama_7b.py" "$@"
