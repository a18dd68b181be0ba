"""Two lines that Horovod's guide has every script write, and that Keras 3 would refuse."""

import functools
from collections.abc import Callable
from typing import Any, Self

import keras

from hvdtrain.patches import patching


class _CallableList(list):
    def __call__(self) -> Self:
        return self


@functools.cache
def accept_horovods_idioms() -> None:
    """Accept `compile(experimental_run_tf_function=False)` and `broadcast_variables(opt.variables())`."""

    def compile(
        original: Callable, *args: Any, experimental_run_tf_function: Any = None, **kwargs: Any
    ) -> Any:
        return original(*args, **kwargs)

    patching.wrap((keras.Model, "compile"), compile)
    for kind in (keras.Optimizer, keras.optimizers.LossScaleOptimizer):
        kind.variables = property(functools.partial(_as_callable, kind.variables.fget))


def _as_callable(variables_of: Callable[[Any], list], optimizer: Any) -> _CallableList:
    return _CallableList(variables_of(optimizer))
