#!/bin/bash
@{directives}

@{setup}

# One task: find its place among the others, and its GPU.
task() {
  export BILM_PROCESS=$SLURM_PROCID BILM_PROCESSES=$SLURM_NTASKS
  # Where Slurm has not bound a task to its own GPU, the task sees all of the node's and picks one.
  IFS=, read -ra visible <<<"${CUDA_VISIBLE_DEVICES:-}"
  if ((@{tasks_per_node} > 1 && ${#visible[@]} != 1)); then
    export BILM_LOCAL_DEVICES=$SLURM_LOCALID
  fi
  "$@" &
  local child=$! code
  trap 'kill -TERM $child 2>/dev/null' TERM
  trap : INT
  while kill -0 $child 2>/dev/null; do wait $child; done
  wait $child
  code=$?
  # srun reports the highest code, so those that forbid a restart are lifted above the rest.
  case $code in 2 | 3) exit $((code + 200)) ;; 130) exit 230 ;; *) exit $code ;; esac
}

leader=127.0.0.1
if ((SLURM_JOB_NUM_NODES > 1)); then
  leader=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
fi
export BILM_COORDINATOR=$leader:$((12000 + SLURM_JOB_ID % 20000))

# The warning before the time limit goes to the tasks alone. This script is signalled only when
# the job is cancelled, or preempted, and then Slurm decides what follows.
ended_by_slurm=0
trap 'ended_by_slurm=1' TERM

srun --kill-on-bad-exit=0 bash -c "$(declare -f task)"'; task "$@"' task @{command}
code=$?
case $code in 202 | 203) exit $((code - 200)) ;; 230) exit 130 ;; 0) exit 0 ;; esac

restarts=$((${SLURM_RESTART_COUNT:-0} + ${BILM_CHAINED:-0}))
if ((ended_by_slurm || restarts >= @{max_restarts})); then
  echo "The job ended with code $code after $restarts restarts. Launch it again to resume." >&2
  exit $code
fi
echo "The job ended with code $code. Restarting it from its last checkpoint." >&2
if ((@{chain})); then
  BILM_CHAINED=$((restarts + 1)) sbatch --dependency="afterany:$SLURM_JOB_ID" "$0"
else
  scontrol requeue "$SLURM_JOB_ID"
fi
exit $code
