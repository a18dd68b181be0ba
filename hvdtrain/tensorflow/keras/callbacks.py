"""Stands in for `horovod.tensorflow.keras.callbacks`."""

from typing import TYPE_CHECKING

from hvdtrain.horovod_api import arguments as _arguments
from hvdtrain.horovod_api.fit_callbacks import (
    BestModelCheckpoint,
    BroadcastGlobalVariablesCallback,
    MetricAverageCallback,
)
from hvdtrain.horovod_api.rates import LearningRateScheduleCallback, LearningRateWarmupCallback
from hvdtrain.keras_client.checkpoint_callback import CheckpointCallback

__all__ = [
    "BestModelCheckpoint",
    "BroadcastGlobalVariablesCallback",
    "CheckpointCallback",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
]

if not TYPE_CHECKING:  # Type checkers should report the missing names.
    __getattr__ = _arguments.missing_from(__name__)
