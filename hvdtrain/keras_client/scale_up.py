"""`scale_up`: the ranks take whole batches in turn, and the learning rate grows with the global batch."""

import math
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hvdtrain import job as jobs
from hvdtrain.patches import optimizer_internals
from hvdtrain.patches.keras_classes import classes
from hvdtrain.trainer import scaling
from hvdtrain.trainer.settings import Settings
from hvdtrain.updates.keras_hooks import is_updating
from hvdtrain.updates.optimizer import innermost

#: For the warm-up, an epoch of unknown length is assumed to have this many steps.
_USUAL_STEPS = 100
_RATE = "_hvdtrain_scaled_rate"


class ScaledRate:
    """The learning rate, scaled for the number of ranks. Only the optimizer's update sees it.

    Callbacks still read and set the script's own rate, and a schedule still advances once for each batch.
    """

    def __init__(self, optimizer: keras.Optimizer, ranks: int) -> None:
        self._optimizer, self.ranks = optimizer, ranks
        rule = (
            "linear" if isinstance(optimizer, classes("optimizers.SGD", "optimizers.legacy.SGD")) else "sqrt"
        )
        self._scale = scaling.full_scale(rule, self.ranks)
        #: `extra` is an offset that keeps the batch count right after the number of ranks changes.
        #: `warmup` is the number of batches in the warm-up.
        self.extra, self.warmup = (tf.Variable(each, trainable=False, dtype=tf.float64) for each in (0, 1))

    def __call__(self) -> Any:
        optimizer = self._optimizer
        batches = tf.cast(optimizer_internals.updates_of(optimizer), tf.float64) * self.ranks + self.extra
        rate = optimizer_internals.rate_at(
            optimizer, tf.cast(batches, optimizer_internals.updates_of(optimizer).dtype)
        )
        if not is_updating():
            return rate
        scale = scaling.warmed_up(
            self._scale, batches, self.warmup, lambda most, value: tf.minimum(value, most)
        )
        return tf.convert_to_tensor(rate) * tf.cast(scale, rate.dtype)

    def resume(self, ranks: int, extra: float) -> None:
        """Correct the batch count, after the optimizer was restored from a run on `ranks` ranks."""
        self.extra.assign(
            extra + int(optimizer_internals.updates_of(self._optimizer).numpy()) * (ranks - self.ranks)
        )


def scaled_rate(optimizer: keras.Optimizer, steps: int | None = None, ranks: int = 0) -> ScaledRate:
    """Return the optimizer's `ScaledRate`, creating it if needed. `steps` is the length of an epoch."""
    optimizer = innermost(optimizer)
    if _RATE not in vars(optimizer):
        vars(optimizer)[_RATE] = rate = ScaledRate(optimizer, ranks or jobs.size())
        rate.warmup.assign(Settings.warmup_epochs * (steps or _USUAL_STEPS) * rate.ranks)
        optimizer_internals.take_rate_from(optimizer, rate)
    return vars(optimizer)[_RATE]


def scale_up_state(optimizers: dict[str, keras.Optimizer]) -> dict[str, Any] | None:
    """Return what a checkpoint must store to resume with a different number of ranks."""
    found = {name: vars(innermost(each)).get(_RATE) for name, each in optimizers.items()}
    if not (rates := {name: rate for name, rate in found.items() if rate}):
        return None
    extra = {name: float(rate.extra.numpy()) for name, rate in rates.items()}
    return {"ranks": max(rate.ranks for rate in rates.values()), "extra": extra}


class OwnBatches(keras.utils.PyDataset):
    """This rank's batches of a script's PyDataset, so that it builds no others."""

    def __init__(self, given: keras.utils.PyDataset, steps_per_epoch: int | None) -> None:
        super().__init__(given.workers, given.use_multiprocessing, given.max_queue_size)
        self._given, self._rank, self._ranks = given, jobs.rank(), jobs.size()
        #: The batches that all ranks together have in an epoch.
        self.total = steps_per_epoch or given.num_batches
        self._seeds = random.Random(jobs.current().common_seed)

    @property
    def num_batches(self) -> int | None:
        total = self._given.num_batches
        return total and math.ceil((total - self._rank) / self._ranks)

    def __getitem__(self, index: int) -> Any:
        return self._given[index * self._ranks + self._rank]

    def on_epoch_begin(self) -> None:
        with self._with_common_seed():
            self._given.on_epoch_begin()

    def on_epoch_end(self) -> None:
        with self._with_common_seed():
            self._given.on_epoch_end()

    @contextmanager
    def _with_common_seed(self) -> Iterator[None]:
        """Give all ranks one seed within the block, where a PyDataset shuffles.

        The ranks have built different batches, so their own generators are in different states by now.
        """
        python, numpy = random.getstate(), np.random.get_state()
        random.seed(seed := self._seeds.getrandbits(32))
        np.random.seed(seed)
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)
