#!/bin/bash
# sbatch --nodes 4 examples/cluster/train.slurm examples/cluster/dpo_70b.yaml output/dpo-70b [--key value ...]
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
# Five minutes before the time is up, the run saves and stops.
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

config=$1
output_dir=$2
shift 2

# A job that is submitted or queued again goes on from its last checkpoint.
if compgen -G "$output_dir/checkpoint-*" > /dev/null; then
    start=(--resume_from_checkpoint true)
else
    start=(--overwrite_output_dir true)
fi

# Each task starts one rank for each GPU of its node.
srun --kill-on-bad-exit dscompat train "$config" --output_dir "$output_dir" "${start[@]}" "$@"
