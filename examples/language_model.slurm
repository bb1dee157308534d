#!/bin/bash
# Trains language_model.py, and queues itself again until that has finished:
#   sbatch examples/language_model.slurm s3://bucket/runs/language-model [--text FILE]
#SBATCH --nodes=1 --gpus-per-node=4 --cpus-per-task=16 --time=04:00:00
#SBATCH --requeue --open-mode=append
#SBATCH --signal=B:USR1@300

# The run lives at its URL, so the next node needs nothing from this one's disk.
export TRACKER_CACHE="${TMPDIR:-/tmp}/tracker-$SLURM_JOB_ID"

# SIGUSR1 comes five minutes before the time limit. After SIGTERM, SLURM itself requeues a job that it
# has pre-empted, and a cancelled one must stay cancelled. $! is the trainer from the moment that it
# starts, whereas a signal could come before a variable was set.
trap 'out_of_time=1; kill -TERM $!' USR1
trap 'kill -TERM $!' TERM

# torchrun passes SIGTERM on, and kills the ranks 30 seconds later. They need longer to save and to send
# the last checkpoint. This is a variable because an older torchrun would refuse the flag.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=240
torchrun --standalone --nproc-per-node "${SLURM_GPUS_ON_NODE:-1}" \
    examples/language_model.py "$@" &

# A signal ends `wait` early.
while wait $!; status=$?; kill -0 $! 2>/dev/null; do :; done

if [[ -n $out_of_time && $status -ne 0 ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
