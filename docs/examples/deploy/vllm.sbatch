#!/bin/bash
# vLLM on two nodes of eight GPUs. To stop it without losing a request: scancel --signal=USR1 JOB
#SBATCH --job-name=vllm
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=8:00:00
# Drain before the time limit. This must be more than --drain-timeout (60) plus --grace (30).
#SBATCH --signal=USR1@120

# srun passes it to every node, and it stays off the command line.
TRIO_REPLICA_SECRET=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export TRIO_REPLICA_SECRET

# vLLM's /health stays 200 with a frozen worker, whereas /health_generate does work, for up to 20 s.
# Without --shutdown-timeout, vLLM aborts its requests on SIGTERM. Keep it below --drain-timeout.
srun trio-replica run --serve --max-restarts 3 --worker-args=--headless \
  --probe http://127.0.0.1:8000/health_generate --probe-timeout 25 -- \
  vllm serve Qwen/Qwen3-235B-A22B --shutdown-timeout 50 \
  --tensor-parallel-size 8 --pipeline-parallel-size '{nnodes}' \
  --nnodes '{nnodes}' --node-rank '{node_rank}' \
  --master-addr '{master_addr}' --master-port '{master_port}'
