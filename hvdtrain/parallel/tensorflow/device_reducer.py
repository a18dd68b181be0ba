"""Sums a layout's buckets with TensorFlow ops, on the gradients' own device, for Horovod and NCCL."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from hvdtrain.cluster import World
from hvdtrain.exchange.formats import BLOCK, WireFormat
from hvdtrain.exchange.layout import Bucket, Layout
from hvdtrain.exchange.routes.stripes import node_groups
from hvdtrain.parallel.tensorflow.base_engine import Reducer
from hvdtrain.parallel.tensorflow.device_stripes import DeviceStripes, Move
from hvdtrain.parallel.tensorflow.ops import all_finite, pack, pieces, unpack
from hvdtrain.patches import compat


class _BucketSum(NamedTuple):
    total: tf.Tensor
    finite: tf.Tensor
    #: This rank's quantization error, if the format has error feedback.
    residual: tf.Tensor | None


class DeviceReducer(Reducer):
    """An engine's subclass supplies three collectives, which number the ranks by their place in the ring."""

    def __init__(self, world: World, layout: Layout, wire: WireFormat) -> None:
        self._layout, self._place = layout, world.ring.index(world.rank)
        groups = node_groups(range(world.size), [world.hosts[rank] for rank in world.ring])
        self._routes = {
            bucket: DeviceStripes(wire, bucket.size // BLOCK, groups, self._place)
            for bucket in layout.buckets
            if bucket.coded
        }
        with tf.init_scope():
            self._residuals = {
                bucket: tf.Variable(tf.zeros([bucket.size // BLOCK, BLOCK]), trainable=False)
                for bucket in self._routes
                if wire.feedback
            }

    @abstractmethod
    def _allreduce(self, bucket: Bucket, values: tf.Tensor) -> tf.Tensor: ...

    @abstractmethod
    def _alltoall(self, bucket: Bucket, move: Move, rows: tf.Tensor) -> tf.Tensor: ...

    @abstractmethod
    def _allgather(self, bucket: Bucket, move: Move, rows: tf.Tensor) -> tf.Tensor:
        """Used only if all ranks get the same rows, and the ring is in the order of the ranks."""

    def _timed(self, bucket: Bucket, name: str, work: Callable[..., Any], *given: tf.Tensor) -> Any:
        """Call `work`. An engine that can see when it runs overrides this, to record it for the timeline."""
        return work(*given)

    def sum(self, tensors: list[tf.Tensor], uncompressed: bool) -> tuple[list[tf.Tensor], tf.Tensor]:
        sums = [
            self._sum_in_stripes(bucket, tensors)
            if bucket.coded and not uncompressed
            else self._sum_in_fp32(bucket, tensors)
            for bucket in self._layout.buckets
        ]
        finite = tf.reduce_all([each.finite for each in sums])
        for bucket, variable in self._residuals.items():
            left = variable if uncompressed else sums[bucket.index].residual
            variable.assign(tf.where(finite, left, 0.0), read_value=False)
        # Each rank decodes with a different compiled program. The update must not be fused with the decoding,
        # or XLA might round it differently on each rank.
        return unpack(self._layout, compat.fusion_barrier([each.total for each in sums])), finite

    def residual(self) -> np.ndarray:
        flat = np.zeros(self._layout.size, np.float32)
        for bucket, residual in self._residuals.items():
            flat[bucket.span] = residual.numpy().reshape(-1)
        return flat

    def load_residual(self, residual: np.ndarray) -> None:
        for bucket, variable in self._residuals.items():
            variable.assign(residual[bucket.span].reshape(variable.shape))

    def _sum_in_fp32(self, bucket: Bucket, tensors: list[tf.Tensor]) -> _BucketSum:
        total = self._allreduce(bucket, pack(bucket, tensors))
        return _BucketSum(total, all_finite([total[: bucket.checked]]), None)

    def _sum_in_stripes(self, bucket: Bucket, tensors: list[tf.Tensor]) -> _BucketSum:
        route, timed, residual = (
            self._routes[bucket],
            partial(self._timed, bucket),
            self._residuals.get(bucket),
        )
        terms = route.gather(pieces(bucket, tensors), None if residual is None else residual.read_value())
        if route.grouped:
            terms = self._alltoall(bucket, route.within, terms)
        shard, sent = timed("encode", route.encode_theirs, terms)
        # The residual must be computed from exactly the codes that were sent. Without the barrier, XLA might
        # compute the codes twice, and round them differently.
        (sent,) = compat.fusion_barrier([sent])
        total, own = timed("reduce", route.encode_own, shard, self._alltoall(bucket, route.out, sent))
        if route.grouped:
            records = self._send_to_each(bucket, route.around, self._send_to_each(bucket, route.back, own))
        else:
            records = self._allgather(bucket, route.back, own)
        return _BucketSum(*timed("decode", route.decode, records, shard, sent, total))

    def _send_to_each(self, bucket: Bucket, move: Move, records: tf.Tensor) -> tf.Tensor:
        """Send the same records to several ranks."""
        return self._alltoall(bucket, move, tf.tile(records, [np.count_nonzero(move.sent), 1]))
