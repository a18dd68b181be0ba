# Your site's settings: the only file here that needs editing. Every job sources it on its first node.

# Load the same modules that Horovod was built with.
# module load openmpi cuda nccl

# The Python environment: the checkout's .venv if there is one, else the one that sbatch was run in.
if [[ -f $scripts/../.venv/bin/activate ]]; then
    source "$scripts/../.venv/bin/activate"
fi

# A node-local folder. DATA_DIR is copied into it on every node, and the copy is removed afterwards.
# STAGE_DIR=/tmp

# How to start the ranks. Left unset, it is srun if that can form an MPI world here, else mpirun.
# LAUNCHER="srun --mpi=pmix"
# LAUNCHER="mpirun"

# The interface to use where nodes have several. `hvdtrain doctor` names it.
# export OMPI_MCA_btl_tcp_if_include=eth0 NCCL_SOCKET_IFNAME=eth0
