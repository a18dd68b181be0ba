"""The sum of a model's gradients over all ranks, in buckets that travel under backprop."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from hvdtrain.errors import InputError
from hvdtrain.exchange.codecs import FORMATS, WIRES
from hvdtrain.exchange.engines import Engine
from hvdtrain.exchange.engines.meter import Meter
from hvdtrain.exchange.layout import Layout, Piece


class GradientExchange:
    """Sums float32 tensors of fixed shapes, given in the order in which backprop yields them.

    All ranks must create their exchanges in the same order, with the same arguments.
    """

    def __init__(
        self, engine: Engine, shapes: Sequence[tuple[int, ...]], wire: str, *, controls: int = 0
    ) -> None:
        if wire not in WIRES:
            raise InputError(f"the wire format must be one of {', '.join(WIRES)}, not {wire!r}")
        self.wire = wire if engine.world.size > 1 else "none"
        code = FORMATS.get(self.wire)
        self._feedback = code is not None and code.feedback
        self._layout = Layout(shapes, controls, compress=code is not None)
        self.meter = Meter()
        self._reducer = engine.reducer(self._layout, code, self.meter)

    @tf.autograph.experimental.do_not_convert
    def sum(
        self, tensors: Sequence[Any], controls: Any = None, exact: bool | tf.Tensor = False
    ) -> tuple[list[tf.Tensor], tf.Tensor, tf.Tensor]:
        """Return the tensors' sums, the controls' sums and whether the former are finite.

        All three are bit-identical on every rank. After a non-finite step the tensors' sums mean
        nothing and the residuals are cleared. `controls` is never compressed, and with `exact`,
        which must be the same on every rank, nothing is.
        """
        shapes = self._layout.shapes
        if len(tensors) != len(shapes) - 1:
            raise ValueError(f"this exchange sums {len(shapes) - 1} tensors, not {len(tensors)}")
        given = [*tensors, tf.zeros(shapes[-1]) if controls is None else controls]
        flat = [
            _flatten(x, shape, size) for x, shape, size in zip(given, shapes, self._layout.sizes, strict=True)
        ]
        sums, finite = self._reducer.sum(flat, exact) if self._layout.buckets else (flat, tf.constant(True))
        *shaped, control_sums = (tf.reshape(x, shape) for x, shape in zip(sums, shapes, strict=True))
        return shaped, control_sums, finite

    def state(self) -> dict[str, np.ndarray]:
        """This rank's state, which may be a live view. Loading it continues a run bit for bit."""
        return {"residual": self._reducer.residual()} if self._feedback else {}

    def load_state(self, state: Mapping[str, np.ndarray]) -> None:
        found = {name: array.shape for name, array in state.items()}
        if found != ({"residual": (self._layout.size,)} if self._feedback else {}):
            raise InputError(f"the saved exchange state {found} is for another model or wire format")
        if self._feedback:
            self._reducer.load_residual(state["residual"])

    def residual(self) -> list[np.ndarray]:
        """What this rank has not sent yet, for each tensor. Only its sum over the ranks matters."""
        arrays = [np.zeros(shape, np.float32) for shape in self._layout.shapes[:-1]]
        if self._feedback:
            flat = self._reducer.residual()
            for piece, at in self._coded_pieces():
                arrays[piece.tensor].reshape(-1)[piece.start : piece.stop] = flat[at]
        return arrays

    def load_residual(self, arrays: Sequence[np.ndarray]) -> None:
        """Take over a residual from any world size, engine or code. Without feedback it is dropped."""
        if [np.shape(array) for array in arrays] != self._layout.shapes[:-1]:
            raise InputError("the saved residuals are for another model")
        if self._feedback:
            flat = np.zeros(self._layout.size, np.float32)
            for piece, at in self._coded_pieces():
                flat[at] = np.ravel(arrays[piece.tensor])[piece.start : piece.stop]
            self._reducer.load_residual(flat)

    def _coded_pieces(self) -> Iterator[tuple[Piece, slice]]:
        coded = {piece for bucket in self._layout.buckets if bucket.coded for piece in bucket.pieces}
        return ((piece, at) for piece, at in self._layout.placed() if piece in coded)


def _flatten(value: Any, shape: tuple[int, ...], size: int) -> tf.Tensor:
    tensor = tf.convert_to_tensor(value, dtype_hint=tf.float32)
    tensor.shape.assert_is_compatible_with(shape)
    return tf.reshape(tf.cast(tensor, tf.float32), [size])
