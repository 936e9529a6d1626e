#!/bin/sh
# llama.cpp, with its layers spread over the workers. Build it with -DGGML_RPC=ON, which
# conda-forge's build lacks. Its RPC speaks only IPv4, so the nodes must reach --addr over IPv4.
# Run this on each node. Under a scheduler, leave out the address, the size and the rank:
#
#   MODEL=model.gguf sh llama-cpp.sh --addr node0 --nnodes 3 --rank auto
#
# Unless the nodes share a home, give them all the same TRIO_REPLICA_SECRET.
# rpc-server has no authentication, so use a private network. On GPUs, take out "-d CPU".
#
# The probe waits for a free slot, as any request does. If all slots can be busy for over a minute,
# raise --probe-timeout.
#
# llama-server drops its requests on SIGTERM, so --drain-delay must outlast the longest one. If it
# does not, llama-server usually aborts, and every node exits with 134. It prints "Remote RPC server
# crashed", though the workers are well: SIGTERM has interrupted a read from one of them.
exec trio-replica run --serve --max-restarts 3 --health-addr :8081 --drain-delay 30 \
  --worker-command 'rpc-server -d CPU -H {node_addr} -p 50052' --worker-port 50052 \
  --probe http://127.0.0.1:8080/completion --probe-body '{"prompt": "Hi", "n_predict": 1}' \
  --probe-timeout 20 "$@" -- \
  llama-server -m "${MODEL:?give the path of a GGUF file}" -ngl 999 --rpc '{worker_endpoints}' \
  --host 0.0.0.0 --port 8080
