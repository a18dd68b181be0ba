"""The learning rate: a pure function of the settings, the global batch and the examples seen."""

from hvdtrain.trainer import scaling
from hvdtrain.trainer.settings import Settings
from hvdtrain.trainer.values import decay


def batch_scale(settings: Settings, global_batch: int, reference_batch: int) -> float:
    return scaling.full_scale(settings.scaling, global_batch / reference_batch)


def learning_rate(settings: Settings, scale: float, epochs_done: float) -> float:
    if epochs_done < settings.warmup_epochs:
        scale = scaling.warmed_up(scale, epochs_done, settings.warmup_epochs, min)
    return settings.learning_rate * scale * decay(settings.lr_schedule)(epochs_done, settings.epochs)
