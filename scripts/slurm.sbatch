#!/bin/bash
# A sweep on Slurm, with one task for each GPU. Activate the environment, then:
#   sbatch scripts/slurm.sbatch STUDY OUT [FLAG]...
# Every node must see OUT. The flags go to `jaxfourier sweep`.
#SBATCH --job-name=jaxfourier
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
# Every task sees all of its node's GPUs, and JAX gives the Nth task the Nth.
#SBATCH --gpu-bind=none
#SBATCH --cpus-per-task=8
# Every task holds a whole checkpoint in host memory while it resumes.
#SBATCH --mem=0
#SBATCH --time=04:00:00
# The tasks get SIGTERM five minutes before the limit, save, and exit with 75.
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

STUDY=${1:?usage: sbatch slurm.sbatch STUDY OUT [FLAG]...}
OUT=${2:?usage: sbatch slurm.sbatch STUDY OUT [FLAG]...}
MAX_RESTARTS=20

# Some versions of srun, such as 22.05, do not inherit --cpus-per-task from the job.
srun ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
    jaxfourier sweep "$STUDY" --out "$OUT" "${@:3}"
status=$?

# srun gives its tasks' highest status: 134 if JAX aborted a task that lost its peer, and 143 if
# SIGTERM came before a task could handle it.
if [[ $status =~ ^(75|134|143)$ ]] && ((${SLURM_RESTART_COUNT:-0} < MAX_RESTARTS)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
