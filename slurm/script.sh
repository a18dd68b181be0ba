#!/bin/bash
# Run a Keras script, module or notebook of your own, as `hvdtrain run` does. That command's flags, and
# Python's, may come before the script.
#
#   sbatch --nodes=2 --ntasks-per-node=4 slurm/script.sh train.py --epochs 30
#
#SBATCH --job-name=hvdtrain
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append

# Slurm runs a copy of this file, so ask it where the original is.
script=$(scontrol show job "${SLURM_JOB_ID:?submit this script with sbatch}" | sed -n 's/^ *Command=//p' | head -1)
scripts=${HVDTRAIN_SLURM_DIR:-$(dirname -- "${script%%.sh *}")}
source "$scripts/common.sh" python "$@"
