# The code that all job scripts share. It runs `hvdtrain "$@"` on the allocation, or the user's script if the
# first argument is `python`, and requeues the job if it had to stop early. A job script sets $scripts to this
# folder, and then sources this file.
# See docs/slurm.md.

# In a job array, one task's SLURM_JOB_ID is the id of the whole array, so scontrol would act on every task.
job=$SLURM_JOB_ID
[[ -z $SLURM_ARRAY_TASK_ID ]] || job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID

say() { echo "hvdtrain job $job: $*" >&2; }
job_shows() { scontrol show job "$job" | grep -q "$1"; }
preempted() { job_shows ' PreemptTime=[0-9]'; }

on_each_node() {
    env -u SLURM_NTASKS_PER_GPU \
        srun --mpi=none --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 "$@"
}

# Prefer srun, because preemption then signals the ranks themselves, which can save. Under mpirun, preemption
# kills MPI's daemons instead. But srun works only if Slurm and this MPI support the same process management
# interface (PMI), and the only way to find that out is to try.
choose_launcher() {
    local srun trial="from mpi4py import MPI; assert MPI.COMM_WORLD.size == $ranks"
    for srun in "srun --mpi=pmix" "srun --mpi=pmi2" srun; do
        if timeout 60 $srun --ntasks="$ranks" python -c "$trial" &>/dev/null; then
            echo "$srun"
            return
        fi
    done
    echo mpirun
}

# Given Python's arguments, succeed if the code that they run imports hvdtrain. Other code needs `hvdtrain
# run`.
distributes_itself() {
    local imports='(^|;)\s*(import|from) +hvdtrain' switches='[bBdEIOPsSuv]'
    while [[ $1 =~ ^-($switches+|$switches*[WX].*)$ ]]; do
        [[ $1 =~ ^-$switches*[WX]$ ]] && shift
        shift || return
    done
    if [[ $1 =~ ^-$switches*c$ ]]; then
        grep -Eq "$imports" <<<"$2"
    elif [[ $1 =~ ^-$switches*m$ ]]; then
        [[ ${2%%.*} == hvdtrain ]] || grep -Eqs "$imports" -- "${2//.//}.py" "${2//.//}/__main__.py"
    else
        [[ -f $1 && ${1,,} != *.ipynb ]] && grep -Eq "$imports" -- "$1"
    fi
}

# Slurm warns with USR1 before the time limit, and sends TERM on scancel. USR1 is the one signal that every
# launcher hands to its ranks.
warned= terminated= launcher_pid=
ask_to_save() { [[ -z $launcher_pid ]] || kill -USR1 "$launcher_pid" 2>/dev/null; }
trap 'warned=1; ask_to_save' USR1
trap 'terminated=1; ask_to_save' TERM

# After `sbatch --export=NONE` or `--export=NAME`, srun would hold back the job's other variables from the
# ranks, including those that site.sh sets. That option has already decided what the job gets from outside.
export SLURM_EXPORT_ENV=ALL

source "$scripts/site.sh"
if ! command -v hvdtrain >/dev/null; then
    say "hvdtrain is not on PATH. Activate its environment before sbatch, or in $scripts/site.sh."
    exit 2
fi

command=$1
shift
if [[ $command == python && $# == 0 ]]; then
    say "name your script, as in: sbatch $scripts/script.sh train.py"
    exit 2
fi

# With only --nodes given, srun would start a rank on each node and mpirun one on each CPU.
ranks=${SLURM_NTASKS:-$((SLURM_JOB_NUM_NODES * ${SLURM_NTASKS_PER_NODE:-1}))}
[[ -n $SLURM_NTASKS ]] || export SLURM_TASKS_PER_NODE="${SLURM_NTASKS_PER_NODE:-1}(x$SLURM_JOB_NUM_NODES)"

# srun's --wait kills the remaining tasks this many seconds after the first one ends, and 0 turns it off. A
# script needs it off, because its rank 0 may keep working after the other ranks have exited.
wait_seconds=8
[[ $command != python ]] || wait_seconds=0

binds_gpus=$SLURM_GPUS_PER_TASK$SLURM_NTASKS_PER_GPU
read -ra launch <<<"${LAUNCHER:-$(choose_launcher)}"
case ${launch[0]##*/} in
    # --kill-on-bad-exit=0 keeps a rank's exit status 75 from killing the others, while --wait still ends the
    # job after a rank has died.
    # Since Slurm 22.05, srun does not inherit --cpus-per-task. Pass it as a flag, and not in the environment,
    # because the srun that mpirun calls must not get it.
    # Under --gpus-per-task or --ntasks-per-gpu, Slurm hides the other tasks' GPUs, which NCCL needs to see.
    srun) launch+=(--ntasks="$ranks" --kill-on-bad-exit=0 --wait="$wait_seconds" --unbuffered
        ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"}
        ${binds_gpus:+--gpu-bind=none}) ;;
    *)
        # MPICH would give all nodes this node's CUDA_VISIBLE_DEVICES, so tell it to pass no variables. The
        # srun that it calls still passes them, with each node's own GPUs. Skip this if the user has
        # configured MPICH, because it may then use ssh in place of srun.
        if [[ ${#launch[@]} == 1 && -z $HYDRA_LAUNCHER$HYDRA_BOOTSTRAP ]] &&
            "${launch[0]}" --version 2>&1 | grep -q HYDRA; then
            launch+=(-genvnone)
        fi
        launch+=(-np "$ranks" --bind-to none) ;;
esac

staged=
unstage() { [[ -z $staged ]] || on_each_node rm -rf -- "$staged"; staged=; }
trap unstage EXIT
if [[ -n $STAGE_DIR && -n $DATA_DIR ]]; then
    staged=$STAGE_DIR/hvdtrain-job-$SLURM_JOB_ID
    copy=$staged/$(basename -- "$(realpath -- "$DATA_DIR")")
    say "copying $DATA_DIR to $staged on each node"
    if ! on_each_node sh -c 'rm -rf -- "$1" && mkdir -p -- "$1" && cp -RL --no-preserve=mode -- "$2" "$3"' \
        sh "$staged" "$DATA_DIR" "$copy"; then
        say "could not copy DATA_DIR ($DATA_DIR) to STAGE_DIR ($STAGE_DIR)."
        exit 2
    fi
    DATA_DIR=$copy
fi

if [[ $command == python ]]; then
    export DATA_DIR OUTPUT_DIR
    if distributes_itself "$@"; then
        program=(python "$@")
    else
        program=(hvdtrain run ${OUTPUT_DIR:+"--output-dir=$OUTPUT_DIR"} "$@")
    fi
else
    # The last of two flags wins, so the user's arguments come after ours.
    program=(hvdtrain "$command" ${DATA_DIR:+"--data-dir=$DATA_DIR"})
    [[ $command == benchmark ]] || program+=(${OUTPUT_DIR:+"--output-dir=$OUTPUT_DIR"})
    program+=("$@")
fi

if [[ -n $warned$terminated ]]; then
    # Do not requeue, because the next attempt would run out of time in the same way.
    say "stopped before training began. If the time limit was the cause, give a longer --time."
    exit 1
fi
# Leave the arguments out of the log, because they may hold a secret. The run's config.json records them, with
# secrets masked.
say "${launch[*]} ${program[*]:0:2}"
"${launch[@]}" "${program[@]}" &
launcher_pid=$!
# A signal ends `wait` early. Once the launcher is gone, one more `wait` returns its status.
while kill -0 $launcher_pid 2>/dev/null; do wait $launcher_pid; done
wait $launcher_pid
status=$?
launcher_pid=

# Ranks also save and exit 75 on scancel, but by then the job is no longer RUNNING.
if [[ $command != benchmark && $status != 0 ]] && job_shows 'JobState=RUNNING'; then
    if preempted || [[ $status == 75 && -z $terminated ]]; then
        unstage
        say "requeueing, to resume from the last checkpoint"
        scontrol requeue "$job" || say "Slurm refused. Submit the job again, without --restart."
    fi
fi
exit $status
