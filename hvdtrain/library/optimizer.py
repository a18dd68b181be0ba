"""`DistributedOptimizer`: a Keras optimizer that averages gradients before it clips and applies them."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from hvdtrain.library import session
from hvdtrain.library.arguments import (
    Average,
    Compression,
    ReduceOp,
    WireFormat,
    checked_op,
    checked_wire,
    missing,
    refuse,
)
from hvdtrain.library.exchanges import identity
from hvdtrain.library.gradients import Reduction

log = logging.getLogger(__name__)

_ATTRIBUTE = "_hvdtrain_distribution"


def DistributedOptimizer(
    optimizer: keras.Optimizer,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: WireFormat = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: ReduceOp = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: Any = None,
    scale_local_gradients: bool = True,
) -> keras.Optimizer:
    """Make `optimizer` apply the average of all ranks' gradients, and return it.

    It keeps its class, state and config, so a model that is saved with it loads in plain Keras.
    """
    refuse(
        "DistributedOptimizer",
        device_dense=(device_dense, ""),
        device_sparse=(device_sparse, ""),
        num_groups=(num_groups, 0),
        groups=(groups, None),
        process_set=(process_set, None),
        scale_local_gradients=(scale_local_gradients, True),
    )
    if not isinstance(optimizer, keras.Optimizer):
        raise NotImplementedError(
            f"hvdtrain supports instances of Keras 3 optimizers only, not {optimizer!r}"
        )
    if backward_passes_per_step != int(backward_passes_per_step) or backward_passes_per_step < 1:
        raise ValueError(f"backward_passes_per_step must be 1 or more, not {backward_passes_per_step!r}")
    reduction = Reduction(
        checked_wire(compression), checked_op(op), sparse_as_dense, gradient_predivide_factor, name
    )
    inner = innermost(optimizer)
    _warn_of_low_bits(inner, reduction.wire)
    distribution = Distribution(reduction, int(backward_passes_per_step), average_aggregated_gradients)
    setattr(inner, _ATTRIBUTE, distribution)
    inner.apply = partial(distribution.apply, type(inner).apply, inner)
    inner._get_current_learning_rate = partial(distribution.learning_rate, inner)
    inner.register_local_var = optimizer.register_local_var = _register_local_var
    return optimizer


def _warn_of_low_bits(optimizer: keras.Optimizer, wire: str) -> None:
    adaptive = not isinstance(optimizer, keras.optimizers.SGD)
    if wire in ("q1", "q2") and adaptive and session.is_distributed() and session.rank() == 0:
        log.warning(
            "%s-bit codes may train much worse with %s, as it takes their error for variance. "
            "Prefer hvd.Compression.quantized(4)",
            *(wire[1:], type(optimizer).__name__),
        )


def _register_local_var(variable: Any) -> None:
    missing("an optimizer", "register_local_var", "register_local_var")


def innermost(optimizer: keras.Optimizer) -> keras.Optimizer:
    """Look through a `LossScaleOptimizer`."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def distribution_of(optimizer: keras.Optimizer) -> "Distribution | None":
    return getattr(innermost(optimizer), _ATTRIBUTE, None)


class Distribution:
    """What `DistributedOptimizer` adds to an optimizer."""

    def __init__(self, reduction: Reduction, passes: int, average_passes: bool) -> None:
        self._reduction, self._passes, self._average_passes = reduction, passes, average_passes
        self._applying = False
        self._count: tf.Variable | None = None
        self._totals: dict[str, tf.Variable] = {}

    @property
    def variables(self) -> list[tf.Variable]:
        """This rank's count and sums of the passes since the last update."""
        return [] if self._count is None else [self._count, *self._totals.values()]

    @tf.autograph.experimental.do_not_convert
    def apply(
        self,
        update: Callable,
        optimizer: keras.Optimizer,
        grads: Sequence[Any],
        trainable_variables: Any = None,
    ) -> None:
        """Exchange the gradients, and give them to `update`, which is `optimizer`'s own `apply`."""
        # A LossScaleOptimizer calls its inner optimizer with gradients that have been exchanged.
        if self._applying or not len(grads) or (trainable_variables is None and not optimizer.built):
            update(optimizer, grads, trainable_variables)
            return
        variables = list(
            optimizer._trainable_variables if trainable_variables is None else trainable_variables
        )

        def step(gradients: Sequence[Any]) -> None:
            reduced = self._reduction(gradients, variables)
            self._applying = True
            try:
                update(optimizer, reduced, variables)
            finally:
                self._applying = False

        if self._passes == 1:
            step(grads)
            return
        if not optimizer.built:
            with keras.name_scope(optimizer.name):
                optimizer.build(variables)
        self._accumulate(grads, variables, step)

    def _accumulate(self, gradients: Sequence[Any], variables: list[Any], step: Callable) -> None:
        with tf.init_scope():
            if self._count is None:
                self._count = tf.Variable(0, dtype=tf.int64, trainable=False)
            for variable, gradient in zip(variables, gradients, strict=True):
                if gradient is not None and identity(variable) not in self._totals:
                    zeros = tf.zeros(variable.shape, variable.dtype)
                    self._totals[identity(variable)] = tf.Variable(zeros, trainable=False)
        totals = [self._totals.get(identity(variable)) for variable in variables]
        for total, gradient in zip(totals, gradients, strict=True):
            if total is not None and gradient is not None:
                total.assign_add(tf.convert_to_tensor(gradient))

        def update() -> None:
            divisor = self._passes if self._average_passes else 1
            step([None if total is None else total / divisor for total in totals])
            for total in totals:
                if total is not None:
                    total.assign(tf.zeros_like(total))

        tf.cond(self._count.assign_add(1) % self._passes == 0, update, lambda: None)

    def learning_rate(self, optimizer: keras.Optimizer) -> Any:
        """A schedule counts passes, as in Horovod. `iterations`, and so Adam, counts updates."""
        rate = optimizer._learning_rate
        if isinstance(rate, keras.optimizers.schedules.LearningRateSchedule) and self._passes > 1:
            return rate((optimizer._iterations + 1) * self._passes - 1)
        return type(optimizer)._get_current_learning_rate(optimizer)
