"""Stands in for `horovod.tensorflow.mpi_ops`."""

from typing import TYPE_CHECKING

from hvdtrain.horovod_api import arguments as _arguments
from hvdtrain.horovod_api.collectives import allgather, broadcast  # noqa: F401
from hvdtrain.tensorflow._names import *  # noqa: F403

if not TYPE_CHECKING:  # Type checkers should report the missing names.
    __getattr__ = _arguments.missing_from(__name__)
