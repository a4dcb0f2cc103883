#!/usr/bin/env bash
# From the repository's root, with its environment active:  sbatch configs/accelerate/slurm.sh CONFIG [--key value ...]
#SBATCH --job-name=rtwi-train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@600
set -euo pipefail

job=${SLURM_JOB_ID:-}
[ -z "${SLURM_ARRAY_TASK_ID:-}" ] || job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID

# Slurm itself requeues only after a node failure or preemption. So it warns this script ten minutes before the time
# limit; the script then has the trainer save and stop, and requeues the job.
requeue=false
on_warning() {
  # A very short job is warned as it starts, and would be requeued for ever. It just runs to its limit.
  [ "$SECONDS" -ge 300 ] || return 0
  requeue=true
  scancel --signal=TERM "$job" || true  # this reaches the trainer, and neither this script nor the job's state
}
trap on_warning USR1
trap 'requeue=false' TERM  # the job was cancelled

# The launcher would give its workers only 30 s to save.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=540
# If the nodes cannot connect, name their network in NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME.
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# The node's rank is known only in the shell that srun starts there. `auto` resumes if there is a checkpoint.
srun --kill-on-bad-exit bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' launch \
  --config_file configs/accelerate/multi-node.yaml --main_process_ip "$first_node" \
  --num_machines "$SLURM_NNODES" --num_processes $((SLURM_NNODES * SLURM_GPUS_ON_NODE)) \
  recipes/grpo.py --config "$@" --resume_from_checkpoint auto &
trainer=$!

# A signal interrupts `wait`, so wait until the trainer is gone, and once more for its exit status.
while kill -0 "$trainer" 2>/dev/null; do wait "$trainer" || true; done
wait "$trainer" && status=0 || status=$?
if $requeue && [ "$status" -ne 0 ]; then
  scontrol requeue "$job"
fi
exit "$status"
