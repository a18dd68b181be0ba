"""NCCL's collectives as TensorFlow ops: custom calls that XLA queues on the step's own stream."""

import bisect
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from hvdtrain.exchange.meter import Meter
from hvdtrain.exchange.nccl.calls import ALLREDUCE, Call
from hvdtrain.exchange.nccl.dispatch import Communicator, Dispatcher
from hvdtrain.parallel.tensorflow import xla
from hvdtrain.parallel.tensorflow.custom_calls import CustomCalls, set_failure
from hvdtrain.patches import compat

#: The lengths to which a tensor is padded if its length is not known until the op runs.
_CAPACITIES = [2**power for power in range(12, 31)]
#: In an eager call, a tensor larger than this is not padded, to save memory. It gets a program of its own.
_LARGEST_PADDED = 2**26


class NcclOps:
    """Runs NCCL's collectives on tensors, inside XLA or outside it.

    XLA compiles a program for one length of tensor, and a call's table (see `exchange/nccl/calls.py`) is
    fixed when it is traced. That suits a training step. But an eager call, or one on a tensor whose shape
    varies, would compile a program for every new length. For those, Python fills in the table as the op runs,
    and the tensor is padded to one of a few lengths. The padding is not sent, so the other ranks need not
    know whether this rank has padded.
    """

    def __init__(self, communicator: Communicator, calls: CustomCalls, ranks: int, *, on_gpu: bool) -> None:
        self._calls, self._ranks = calls, ranks
        self._dispatcher = Dispatcher(communicator, ranks, on_gpu=on_gpu, on_error=set_failure)
        self._target = calls.register(self._dispatcher.address)
        self._varying_table = Call(ALLREDUCE, 0).table(ranks)
        # Compiled programs hold the addresses of tables and meters, so none of those is ever freed.
        self._tables: dict[tuple[Call, Meter | None], np.ndarray] = {}
        self._program = functools.cache(self._trace_program)
        self._any_length = functools.cache(self._trace_any_length)

    def run(
        self, describe: Callable[..., Call], tensor: tf.Tensor, *counts: Any, meter: Meter | None = None
    ) -> tf.Tensor:
        """Run a collective, and return its flat result.

        `describe` makes the `Call` from the tensor's size in bytes and the `counts`.
        """
        flat, known = tf.reshape(tf.stop_gradient(tensor), [-1]), list(map(tf.get_static_value, counts))
        if flat.shape[0] is None or any(each is None for each in known):
            xla.refuse("the shape of a tensor that it sends is not known when it is traced")
            return self._run_varying(describe, flat, counts)
        call = describe(flat.shape[0] * flat.dtype.size, *(np.asarray(each).tolist() for each in known))
        if tf.executing_eagerly() and max(flat.shape[0], call.result_bytes) <= _LARGEST_PADDED:
            choice, padding, length = self._fill_table(call, flat.shape[0], flat.dtype)
            return self._run_padded(_CAPACITIES[choice], tf.pad(flat, [[0, padding]]))[:length]
        if (call, meter) not in self._tables:
            self._tables[call, meter] = call.table(self._ranks, meter.counter.ctypes.data if meter else 0)
        address, length = self._tables[call, meter].ctypes.data, call.result_bytes // flat.dtype.size
        if compat.in_xla():
            return self._calls.call(self._target, address, flat, length)
        return self._run_program(address, flat, length)

    def _run_varying(self, describe: Callable[..., Call], flat: tf.Tensor, counts: tuple) -> tf.Tensor:
        def fill_table(length: np.ndarray, *given: np.ndarray) -> np.ndarray:
            call = describe(int(length) * dtype.size, *(each.tolist() for each in given))
            return np.array(self._fill_table(call, int(length), dtype), np.int32)

        # The one shared table can be overwritten once the previous call has been queued. Only shapes go to
        # Python, so the host does not wait for the device.
        dtype, given = flat.dtype, [tf.size(flat), *counts]
        numbers = self._calls.in_turn(lambda: tf.numpy_function(fill_table, given, tf.int32, name="describe"))
        choice, padding, length = tf.unstack(tf.reshape(numbers, [3]))
        return tf.stop_gradient(self._any_length(dtype)(choice, tf.pad(flat, [[0, padding]])))[:length]

    def _fill_table(self, call: Call, given: int, dtype: tf.DType) -> tuple[int, int, int]:
        """Return which capacity the call needs, the padding of the input, and the result's length."""
        self._varying_table[:] = call.table(self._ranks)
        length = call.result_bytes // dtype.size
        choice = bisect.bisect_left(_CAPACITIES, max(given, length))
        return choice, _CAPACITIES[choice] - given, length

    def _run_padded(self, capacity: int, padded: tf.Tensor) -> tf.Tensor:
        return self._run_program(self._varying_table.ctypes.data, tf.reshape(padded, [capacity]), capacity)

    def _run_program(self, table: int, flat: tf.Tensor, length: int) -> tf.Tensor:
        with tf.device(self._calls.device):
            return tf.stop_gradient(self._program(table, flat.dtype, flat.shape[0], length)(flat))

    def _trace_program(self, table: int, dtype: tf.DType, given: int, length: int) -> Any:
        """Trace an XLA program that holds only one call, for a step that is not compiled itself."""
        function = xla.compiled(lambda flat: self._calls.call(self._target, table, flat, length))
        with tf.init_scope():
            return function.get_concrete_function(tf.TensorSpec([given], dtype))

    def _trace_any_length(self, dtype: tf.DType) -> Any:
        """Trace a function with a branch for each capacity. XLA compiles a branch when it is first taken."""

        def run(choice: tf.Tensor, padded: tf.Tensor) -> tf.Tensor:
            branches = [functools.partial(self._run_padded, each, padded) for each in _CAPACITIES]
            return tf.switch_case(choice, branches)

        with tf.init_scope():
            specs = tf.TensorSpec([], tf.int32), tf.TensorSpec([None], dtype)
            return tf.function(run, autograph=False).get_concrete_function(*specs)
