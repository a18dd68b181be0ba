"""Horovod's functions that describe the job and the build, such as `local_rank` and `nccl_built`."""

from collections import Counter
from typing import Any

import tensorflow as tf

from hvdtrain import job as jobs
from hvdtrain.cluster import library
from hvdtrain.cluster.launcher import find_launch
from hvdtrain.horovod_api.arguments import refuse
from hvdtrain.job import current, rank, size
from hvdtrain.parallel.tensorflow.engines import horovod_built


def is_initialized() -> bool:
    """Whether `init` has been called. The job that `hvdtrain run` starts before that does not count."""
    return jobs.is_initialized() and not current().script


def local_rank() -> int:
    """This rank's place among the ranks on its host."""
    return current().world.local_rank


def local_size() -> int:
    return current().world.local_size


def cross_rank() -> int:
    """This rank's place among the ranks that have its local rank."""
    return _cross_ranks().index(rank())


def cross_size() -> int:
    return len(_cross_ranks())


def is_homogeneous() -> bool:
    """Whether every host has as many ranks."""
    return len(set(Counter(current().world.hosts).values())) == 1


def rank_op(name: str | None = None) -> tf.Tensor:
    return tf.constant(rank())


def size_op(process_set_id: Any = 0, name: str | None = None) -> tf.Tensor:
    refuse("size_op", process_set_id=(process_set_id, 0))
    return tf.constant(size())


def local_rank_op(name: str | None = None) -> tf.Tensor:
    return tf.constant(local_rank())


def local_size_op(name: str | None = None) -> tf.Tensor:
    return tf.constant(local_size())


def mpi_built() -> bool:
    """Every engine runs on MPI, and `init` refuses one without support for threads."""
    return True


def gloo_built() -> bool:
    """No engine uses Gloo, DDL or oneCCL."""
    return False


mpi_enabled = mpi_threads_supported = mpi_built
gloo_enabled = ddl_built = ccl_built = gloo_built


def nccl_built() -> int:
    """The version of NCCL in the horovod engine, or 0."""
    return _built("nccl")


def cuda_built() -> bool:
    return bool(_built("cuda"))


def rocm_built() -> bool:
    return bool(_built("rocm"))


def _built(feature: str) -> int:
    if find_launch():
        library.load()  # Load MPI first, because Horovod would load it without our workarounds.
    return horovod_built(feature)


def _cross_ranks() -> list[int]:
    ranks: dict[str, list[int]] = {}
    for each, host in enumerate(current().world.hosts):
        ranks.setdefault(host, []).append(each)
    return sorted(local[local_rank()] for local in ranks.values() if len(local) > local_rank())
