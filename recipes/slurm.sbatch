#!/bin/bash
# Two nodes of eight GPUs. Never run on a cluster: adapt the sizes and the partition to yours.
#   sbatch recipes/slurm.sbatch Qwen/Qwen2.5-72B-Instruct chats.jsonl --output_dir /shared/runs/qwen
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
# Five minutes before the limit, the run saves a checkpoint and stops with the status 143.
# The same command resumes it, so jobs can be chained with --dependency=afterany:JOB.
#SBATCH --signal=TERM@300
set -euo pipefail

# Activate your environment here. On nodes without a network, download the model first, and set
# HF_HUB_OFFLINE=1 and USE_HUB_KERNELS=NO.

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
# The launcher kills its ranks 30 seconds after a signal, unless it is told otherwise. An older torch may not read this.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=280
# Each node's rank is only known in its own task.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=1 bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' launch \
    --multi_gpu --num_machines "$SLURM_NNODES" --num_processes $((SLURM_NNODES * SLURM_GPUS_ON_NODE)) \
    --main_process_ip "$first_node" --main_process_port 29500 \
    -m trl_ext train "$@"
