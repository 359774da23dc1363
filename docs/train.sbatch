#!/bin/bash
# sbatch --nodes 4 train.sbatch pretrain --config beit_b_visda --train.micro_batch_size 32 --data SHARDS --out RUN
# Submit it from a shell in which the environment is active.
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export first_node port=$((20000 + SLURM_JOB_ID % 20000))

export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=240  # seconds for the last step and its save

# The run folder, if the arguments name it.
run=$(printf '%s\n' "$@" | sed 's/^--out=/--out\n/' | grep -A 1 -x -e --out | tail -n 1)
newest_state() { printf '%s\n' "$run"/state/step-* | tail -n 1; }
state_at_start=$(newest_state)

# Near the time limit: TERM reaches each torchrun, whose ranks save and stop.
trap 'out_of_time=1; scancel --signal=TERM "$SLURM_JOB_ID"' USR1

# Some versions of srun do not inherit the cores.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 --wait=120 \
  bash -c 'exec torchrun --nnodes "$SLURM_NNODES" --node_rank "$SLURM_NODEID" \
  --nproc_per_node "${SLURM_GPUS_ON_NODE:-1}" --master_addr "$first_node" --master_port "$port" \
  -m beit_adapt "$@"' torchrun "$@" &
step=$!
wait "$step"
status=$?

if [ -n "${out_of_time:-}" ]; then
  wait "$step"
  status=$?
fi
[ "$status" -eq 0 ] && exit

# Slurm itself does not requeue a pre-empted job that ends within its grace time.
if ! scontrol show job "$SLURM_JOB_ID" | grep -q 'PreemptTime=[0-9]'; then
  [ -n "${out_of_time:-}" ] || exit "$status"
  if [ -d "$run/state" ] && [ "$(newest_state)" = "$state_at_start" ]; then
    echo "This job saved nothing new in $run, so it is not requeued." >&2
    exit "$status"
  fi
fi
scontrol requeue "$SLURM_JOB_ID"
