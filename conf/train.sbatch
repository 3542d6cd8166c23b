#!/bin/bash
# Runs `train` or `eval`, and requeues itself until that is finished:
#
#   sbatch --nodes=2 --ntasks-per-node=4 --gpus-per-node=4 --cpus-per-task=10 --time=4:00:00 \
#       conf/train.sbatch train -c imagenet band=lp65 data.path=/data/imagenet
#
# Use one task for each GPU. Activate the environment first, or set PYTHON to its interpreter.
#
#SBATCH --job-name=lightning-freq
#SBATCH --requeue
#SBATCH --signal=USR1@180
#SBATCH --open-mode=append

# scancel signals this shell too. Let the run save, and then stay cancelled.
cancelled=false
trap 'cancelled=true' TERM

srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --kill-on-bad-exit=0 --wait=100 \
    "${PYTHON:-python}" -m lightning_freq "$@"
status=$?

# 143: the run saved and stopped. 138: SIGUSR1 came while it was still starting.
if ! $cancelled && [[ $status == 143 || $status == 138 ]]; then
    # The last task of an array has the id of the whole array.
    task=${SLURM_ARRAY_TASK_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
    scontrol requeue "${task:-$SLURM_JOB_ID}"
fi
exit $status
