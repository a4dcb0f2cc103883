#!/usr/bin/env bash
# From the repository's root, with its environment active:  sbatch configs/accelerate/slurm.sh CONFIG [--key value ...]
#SBATCH --job-name=rtwi-train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --signal=TERM@600
set -euo pipefail

# SIGTERM comes ten minutes before the time limit. The launcher would give its workers only 30 s to save.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=540
# If the nodes cannot connect, name their network in NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME.
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# The node's rank is known only in the shell that srun starts there. `auto` resumes if there is a checkpoint.
srun --kill-on-bad-exit bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' launch \
  --config_file configs/accelerate/multi-node.yaml --main_process_ip "$first_node" \
  --num_machines "$SLURM_NNODES" --num_processes $((SLURM_NNODES * SLURM_GPUS_ON_NODE)) \
  recipes/grpo.py --config "$@" --resume_from_checkpoint auto
