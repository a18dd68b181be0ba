"""Stands in for `horovod.tensorflow.sync_batch_norm`."""

from hvdtrain.horovod_api.keras_models import SyncBatchNormalization

__all__ = ["SyncBatchNormalization"]
