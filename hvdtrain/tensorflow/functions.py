"""Stands in for `horovod.tensorflow.functions`."""

from hvdtrain.horovod_api.variables import allgather_object, broadcast_object, broadcast_variables

__all__ = ["allgather_object", "broadcast_object", "broadcast_variables"]
