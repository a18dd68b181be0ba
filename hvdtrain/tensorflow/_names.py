"""The names that `hvdtrain.keras` and `hvdtrain.tensorflow` have in common."""
# ruff: noqa: F401

from hvdtrain.horovod_api.collectives import alltoall
from hvdtrain.horovod_api.grouped import grouped_allgather, grouped_allreduce, grouped_reducescatter
from hvdtrain.horovod_api.join import join
from hvdtrain.horovod_api.keras_models import SyncBatchNormalization, load_model
from hvdtrain.horovod_api.optimizer import PartialDistributedOptimizer
from hvdtrain.horovod_api.queries import (
    ccl_built,
    cross_rank,
    cross_size,
    cuda_built,
    ddl_built,
    gloo_built,
    gloo_enabled,
    is_homogeneous,
    is_initialized,
    local_rank,
    local_rank_op,
    local_size,
    local_size_op,
    mpi_built,
    mpi_enabled,
    mpi_threads_supported,
    nccl_built,
    rank_op,
    rocm_built,
    size_op,
)
from hvdtrain.horovod_api.shard import shard
from hvdtrain.horovod_api.start import init
from hvdtrain.horovod_api.tape import DistributedGradientTape, PartialDistributedGradientTape
from hvdtrain.horovod_api.variables import allgather_object, broadcast_, broadcast_object, broadcast_variables
from hvdtrain.job import barrier, rank, shutdown, size
from hvdtrain.job.collectives import Average, Max, Min, Product, Sum
from hvdtrain.job.compression import Compression
from hvdtrain.job.drift import check_replicas
from hvdtrain.keras_client.api import distribute
