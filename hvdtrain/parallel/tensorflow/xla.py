"""Helpers for compiling a step that communicates with XLA, and for keeping the host from waiting on it."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import tensorflow as tf

from hvdtrain.errors import HvdtrainError
from hvdtrain.patches import compat

#: While `try_to_compile` traces a function, this collects the reasons not to compile it.
_obstacles: ContextVar[list[str] | None] = ContextVar("obstacles_to_xla", default=None)


def try_to_compile(function: Callable[..., Any], *arguments: Any) -> tuple[Any, str | None]:
    """Trace a function for XLA. Return it, and a reason not to call it if there is one."""
    # The trace must finish even if it finds such a reason, or the variables that it creates get no values.
    token = _obstacles.set(obstacles := [])
    try:
        traced = compiled(function).get_concrete_function(*arguments)
    finally:
        _obstacles.reset(token)
    if any("PyFunc" in name or name.startswith("Horovod") for name in compat.ops_in(traced.graph)):
        obstacles.append("it calls Python, or communicates on an engine other than nccl")
    return traced, next(iter(obstacles), None)


def avoid(reason: str) -> None:
    """Record a reason not to compile the code that is being traced. Only `try_to_compile` heeds it."""
    if (obstacles := _obstacles.get()) is not None and compat.in_xla():
        obstacles.append(reason)


def refuse(reason: str) -> None:
    """Like `avoid`, for code that cannot be compiled. If the script itself asked for XLA, this raises."""
    if _obstacles.get() is None and compat.in_xla():
        raise HvdtrainError(
            f"XLA cannot compile this function, as {reason}. Pass jit_compile=False to tf.function(); "
            "a function that holds only the forward and backward pass may still be compiled"
        )
    avoid(reason)


def compiled(function: Callable[..., Any]) -> Any:
    return tf.function(function, jit_compile=True, autograph=False)


# To take a branch, the host must fetch the condition from the GPU, and so wait for all that is queued there.
# Within XLA, `choose` and `only_if` therefore compute both cases and select one, which XLA fuses into one
# pass over the values.


def choose(condition: tf.Tensor, yes: Sequence[tf.Tensor], no: Callable[[], list[tf.Tensor]]) -> list[Any]:
    """Return the tensors `yes` if the condition holds, and otherwise those that `no` computes."""
    if not compat.in_xla():
        return tf.cond(condition, lambda: list(yes), no)
    return [tf.where(condition, first, second) for first, second in zip(yes, no(), strict=True)]


def only_if(condition: tf.Tensor, action: Callable[[], object], changed: Sequence[tf.Variable]) -> None:
    """Take an action if the condition holds. Its only effect must be to assign to the `changed` variables."""

    def act() -> None:
        action()

    if not compat.in_xla():
        tf.cond(condition, act, lambda: None)
        return
    before = [variable.read_value() for variable in changed]
    act()
    for variable, old in zip(changed, before, strict=True):
        variable.assign(tf.where(condition, variable, old), read_value=False)
