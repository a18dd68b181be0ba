"""A world of one rank, where every collective is the identity and MPI may be absent."""

from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from hvdtrain.cluster import World
from hvdtrain.exchange.codecs import Format
from hvdtrain.exchange.engines.meter import Meter
from hvdtrain.exchange.layout import Layout
from hvdtrain.exchange.packing import all_finite


class _Identity:
    def sum(self, tensors: list[tf.Tensor], exact: bool | tf.Tensor) -> tuple[list[tf.Tensor], tf.Tensor]:
        return tensors, all_finite(tensors[:-1])

    def residual(self) -> np.ndarray:
        return np.empty(0, np.float32)

    def load_residual(self, residual: np.ndarray) -> None:
        """Nothing is ever held back."""


@dataclass
class SoloEngine:
    world: World
    name: str

    def reducer(self, layout: Layout, wire: Format | None, meter: Meter) -> _Identity:
        return _Identity()

    def allreduce(self, tensor: tf.Tensor) -> tf.Tensor:
        return tf.identity(tensor)

    def allgather(self, tensor: tf.Tensor) -> tf.Tensor:
        return tf.identity(tensor)

    def broadcast(self, tensor: tf.Tensor, root: int) -> tf.Tensor:
        return tf.identity(tensor)
