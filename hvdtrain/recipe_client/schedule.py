"""The learning rate: a pure function of the settings, the global batch and the examples seen."""

from hvdtrain.trainer.settings import Settings
from hvdtrain.trainer.values import decay

_POWERS = {"linear": 1.0, "sqrt": 0.5, "none": 0.0}


def batch_scale(settings: Settings, global_batch: int, reference_batch: int) -> float:
    return float((global_batch / reference_batch) ** _POWERS[settings.scaling])


def learning_rate(settings: Settings, scale: float, epochs_done: float) -> float:
    """Ramp from the unscaled rate to the scaled one over the warm-up, as Goyal et al. do, and decay."""
    if epochs_done < settings.warmup_epochs and scale > 1:
        scale = 1 + (scale - 1) * epochs_done / settings.warmup_epochs
    return settings.learning_rate * scale * decay(settings.lr_schedule)(epochs_done, settings.epochs)
