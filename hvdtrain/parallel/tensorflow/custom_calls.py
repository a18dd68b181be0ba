"""Lets an XLA program call a C function of ours, in an order that is the same on every rank.

TensorFlow has no public way to name such a function. This goes to the C++ registry of XLA's older
custom-call interface, so the nccl engine tries it with known values before it relies on it.
"""

import ctypes
import functools
import os
import secrets
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from hvdtrain.parallel.tensorflow import graph_errors
from hvdtrain.patches import compat

_REGISTRY = "_ZN3xla24CustomCallTargetRegistry6GlobalEv"
_REGISTER = (
    "_ZN3xla24CustomCallTargetRegistry8RegisterERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEEPvS8_"
)
_OPERATOR_NEW = "_Znwm"
#: A custom call's arguments: the result (on a CPU) or the stream (on a GPU), the buffers, the opaque text and
#: its length, and the status.
_CUSTOM_CALL = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3, ctypes.c_size_t, ctypes.c_void_p)


class _String(ctypes.Structure):
    """libstdc++'s `std::string`."""

    _fields_ = (
        ("text", ctypes.c_char_p),
        ("length", ctypes.c_size_t),
        ("capacity", ctypes.c_size_t),
        ("unused", ctypes.c_size_t),
    )


class _Status(ctypes.Structure):
    """`XlaCustomCallStatus` of TensorFlow 2.16, which is a `std::optional<std::string>`."""

    _fields_ = (("message", _String), ("has_message", ctypes.c_bool))


class CustomCalls:
    """Makes custom calls, and chains them: each takes a value from the one before it as an operand.

    Each rank compiles its own program, and XLA is free to order independent calls differently on each, which
    would deadlock them. The value passes through a variable, so the order also holds across branches, loops
    and functions, with XLA or without it.
    """

    def __init__(self, *, on_gpu: bool) -> None:
        self._platform = b"CUDA" if on_gpu else b"Host"
        #: Where the programs must run, whatever device a script has asked for around them.
        self.device = "GPU:0" if on_gpu else "CPU:0"
        with tf.device(self.device):
            self.token = tf.Variable(0.0, trainable=False, name="token")
        self._python_functions: list[Callable[[], object]] = []
        self._python_callback = _CUSTOM_CALL(self._call_python)
        self._python_target = self.register(ctypes.cast(self._python_callback, ctypes.c_void_p).value or 0)

    def register(self, address: int) -> str:
        """Register the C function at this address, which must stay valid, and return its name for XLA."""
        # The name is random, so that a graph exported with this call cannot reach some other function when
        # another process loads it.
        name, library = f"hvdtrain_{secrets.token_hex(8)}".encode(), _tensorflow()
        registry = ctypes.CFUNCTYPE(ctypes.c_void_p)((_REGISTRY, library))()
        texts = [ctypes.byref(_String(each, len(each))) for each in (name, self._platform)]
        library[_REGISTER](ctypes.c_void_p(registry), texts[0], ctypes.c_void_p(address), texts[1])
        return name.decode()

    def call(self, target: str, number: int, operand: tf.Tensor, length: int) -> tf.Tensor:
        """Within XLA: give the function a number and a tensor, and return the `length` values it writes."""
        spec = tf.TensorSpec([max(length, 1)], operand.dtype)
        operands = [tf.stop_gradient(operand), self.token.read_value()]
        result = tf.stop_gradient(compat.custom_call(target, operands, spec, str(number)))
        first = tf.math.real(result[0]) if result.dtype.is_complex else result[0]
        self.token.assign(tf.cast(first, tf.float32), read_value=False)
        return result[:length]

    def call_python(self, function: Callable[[], object]) -> None:
        """Within XLA: call a function when the host gets to this place. It does not wait for a GPU."""
        self._python_functions.append(function)
        self.call(self._python_target, len(self._python_functions) - 1, tf.zeros([1]), 1)

    def in_turn(self, block: Callable[[], tf.Tensor]) -> tf.Tensor:
        """Outside XLA: run a host op after the custom calls before it, and before those that follow."""
        if tf.executing_eagerly():
            return block()
        with tf.control_dependencies([self.token.read_value()]):
            result = block()
        with tf.control_dependencies([result]):
            self.token.assign(0.0, read_value=False)
        return result

    def _call_python(self, _first: int, _buffers: int, text: int, length: int, status: int) -> None:
        function = self._python_functions[int(ctypes.string_at(text, length).strip(b'"'))]
        try:
            graph_errors.remembered(function)()
        except BaseException as error:  # No exception can pass through the C++ code that has called this.
            set_failure(status, str(error) or type(error).__name__)


def set_failure(status: int, message: str) -> None:
    """From within a custom call: end the program, so that TensorFlow raises an error with this message."""
    text, library = message.encode(), _tensorflow()
    if hasattr(library, "XlaCustomCallStatusSetFailure"):
        library.XlaCustomCallStatusSetFailure(ctypes.c_void_p(status), text, ctypes.c_size_t(len(text)))
        return
    # TensorFlow 2.16 does not export that function, so this does what it would. XLA frees the text.
    memory = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)((_OPERATOR_NEW, library))(len(text) + 1)
    ctypes.memmove(memory, text, len(text) + 1)
    filled = _Status.from_address(status)
    filled.message, filled.has_message = _String(memory, len(text), len(text)), True


@functools.cache
def _tensorflow() -> Any:
    return ctypes.CDLL(os.path.join(tf.sysconfig.get_lib(), "libtensorflow_cc.so.2"))
