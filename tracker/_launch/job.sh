#!/bin/bash
# Made by `tracker submit`. The job saves before its time limit, and queues itself again.
#SBATCH --requeue --open-mode=append --job-name=tracker
#SBATCH @{options}
command=(@{command})
python=@{python}

# In an array, one task's SLURM_JOB_ID stands for all the tasks.
job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}
start=${SLURM_RESTART_COUNT:-0}
nodes=${SLURM_JOB_NUM_NODES:-1}

# A script that names no folder goes on in this one at each start.
folder=@{folder}${SLURM_ARRAY_TASK_ID:+-$SLURM_ARRAY_TASK_ID}
export TRACKER_JOB=$start:$folder
# torchrun would kill its ranks 30 seconds after a signal. SLURM's own limit is enough.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-3600}

if ((nodes > 1)); then
    export PET_NNODES=$nodes PET_RDZV_BACKEND=c10d PET_RDZV_ID=$job-$start
    export PET_RDZV_ENDPOINT=$(hostname):$((20000 + SLURM_JOB_ID % 10000))
    command=(
        srun --ntasks="$nodes" --ntasks-per-node=1 --kill-on-bad-exit=0
        ${SLURM_CPUS_PER_TASK:+--cpus-per-task=$SLURM_CPUS_PER_TASK} "${command[@]}"
    )
fi

stop() {
    # srun would answer SIGTERM by killing its tasks, so SLURM takes the signal to them.
    if ((nodes > 1)); then scancel --signal=TERM "$job"; else kill -TERM $! 2>/dev/null; fi
}

requeue() {
    case $("$python" -P -m tracker._launch.slurm "$folder"):$1 in
        stalled:*) echo "tracker: not requeued, as the last starts got no further in $folder" >&2 ;;
        killed:0 | *:[1-9]*) scontrol requeue "$job" ;;
    esac
}

# SLURM sends SIGTERM to cancel, to pre-empt, and at the time limit. It requeues a pre-empted job
# itself. At the limit the command is still saving, and may be killed before it has.
end() {
    warned=
    if [[ $(squeue --noheader --jobs="$job" --format=%r) == TimeLimit ]]; then requeue 1; fi
}

warned=
trap 'warned=1; stop' @{warning}
trap '((nodes > 1)) || stop; end' TERM
"${command[@]}" &

# A signal ends `wait` early.
while kill -0 $! 2>/dev/null; do wait $!; done
wait $!
status=$?

if [[ $warned ]]; then requeue $status; fi
exit $status
