"""Errors that keep their type when they are raised inside a `tf.function`.

Each is both an `HvdtrainError` and the TensorFlow error that Horovod would raise, so a script can catch
either.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from hvdtrain.errors import HvdtrainError
from hvdtrain.parallel.tensorflow import ops

#: The latest error that was raised inside a graph. TensorFlow keeps only its text.
_raised: list[HvdtrainError] = []
_after_the_call: list[Callable[[], None]] = []
_calling = threading.Lock()


class _OpError(HvdtrainError):
    def __init__(self, message: str) -> None:
        super().__init__(None, None, message)
        self.args = (message,)

    def __str__(self) -> str:
        return self.args[0]  # TensorFlow adds the graph's stack to `message`.


class Mismatch(_OpError, tf.errors.FailedPreconditionError):
    """The ranks are not making the same call."""


class BadArgument(_OpError, tf.errors.InvalidArgumentError):
    """A collective was given a tensor that it cannot take."""


def on_host(function: Callable[..., Any], inputs: Sequence[Any], result: Any, name: str) -> Any:
    """Call `function` on eager tensors, now or when the graph runs. `result` is the type that it returns."""
    if tf.executing_eagerly():
        return function(*map(tf.convert_to_tensor, inputs))
    return ops.on_host(remembered(function), list(map(tf.stop_gradient, inputs)), result, name)


def remembered(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function that a graph calls, so that the graph's caller gets its `HvdtrainError` unchanged."""

    def remembering(*values: tf.Tensor) -> Any:
        try:
            return function(*values)
        except HvdtrainError as error:
            _raised[:] = [error]
            raise

    return remembering


def run_after_the_call(work: Callable[[], None]) -> None:
    """From within a graph: have the main thread call `work` once its tf.function has returned."""
    _after_the_call.append(work)


def call_graph(original: Callable, *args: Any, **kwargs: Any) -> Any:
    """The hook on every call of a traced function."""
    # Other threads, and the Python ops within a graph, call functions in the middle of a step. So only the
    # main thread's outermost call runs the work that `run_after_the_call` has queued.
    if _calling.locked() or threading.current_thread() is not threading.main_thread():
        return _restore_our_error(original, *args, **kwargs)
    with _calling:
        result = _restore_our_error(original, *args, **kwargs)
        while _after_the_call:
            _after_the_call.pop(0)()
    return result


def _restore_our_error(original: Callable, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(*args, **kwargs)
    except tf.errors.OpError as error:
        if _raised and str(_raised[0]).partition("\n")[0] in error.message:
            raise _raised.pop() from None
        raise
