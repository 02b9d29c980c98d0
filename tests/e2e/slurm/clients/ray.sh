#!/bin/bash
# shellcheck disable=SC2206
#SBATCH --job-name=ray
#SBATCH --cpus-per-task=2
#SBATCH --mem-per-cpu=2GB
#SBATCH --nodes=2
#SBATCH --tasks-per-node=1
#SBATCH --time=00:30:00

nodes=($(scontrol show hostnames "$SLURM_JOB_NODELIST"))
srun --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" \
    ray symmetric-run --address "${nodes[0]}:6379" --min-nodes "$SLURM_JOB_NUM_NODES" \
    --num-cpus="$SLURM_CPUS_PER_TASK" -- python -u with_ray.py
