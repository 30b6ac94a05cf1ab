#!/usr/bin/env bash
# sbatch --nodes 4 recipes/slurm.sh ACCELERATE_CONFIG RECIPE [FLAG ...]
# Submit it with the environment active. `sbatch --gpus-per-node N` overrides the line below.
#SBATCH --job-name=gkd-plus
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
set -euo pipefail

config=$1 recipe=$2
shift 2
nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
first_node=${nodes%%$'\n'*}

# Each node has one launcher, which learns its own number only once srun has started it.
# A job that is queued again goes on from its last checkpoint.
srun --kill-on-bad-exit bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' launcher \
    --config_file "$config" --num_machines "$SLURM_NNODES" --num_processes $((SLURM_NNODES * SLURM_GPUS_ON_NODE)) \
    --main_process_ip "$first_node" --main_process_port $((20000 + SLURM_JOB_ID % 10000)) \
    -m gkd_plus gkd --config "$recipe" --resume_from_checkpoint true "$@"
