"""Average a step's gradients over the ranks, whether dense, sparse or missing."""

import enum
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import tensorflow as tf

from hvdtrain import job as jobs
from hvdtrain.exchange.formats import CODES, FP32, WireFormat
from hvdtrain.job import drift
from hvdtrain.job.collectives import Average, Max, ReduceOp, Sum, allgather, allreduce
from hvdtrain.job.sync import JoinFiller, after, describe
from hvdtrain.parallel.replica import Sums, Update
from hvdtrain.parallel.strategies.base import StrategyId
from hvdtrain.parallel.tensorflow import scatter, xla
from hvdtrain.patches.compat import unwrapped, variable_id
from hvdtrain.sharing.markers import Piggyback

T = TypeVar("T")


class _Kind(enum.IntEnum):
    """A gradient's kind. The ranks agree on the highest, since each can be converted to those after it."""

    missing = 0
    sparse = 1
    dense = 2


@dataclass(frozen=True)
class GradientReducer:
    """Sums or averages gradients over the ranks, with the options of a distributed optimizer or tape."""

    wire: WireFormat
    op: ReduceOp
    sparse_as_dense: bool
    predivide: float
    name: str | None
    scale_local: bool
    #: The ids of the variables whose gradients stay on this rank.
    local: set[str] = field(default_factory=set)
    #: The `name` and the options of an asynchronous strategy, or None for an allreduce.
    async_strategy: dict[str, Any] | None = None
    #: Set only within a shared step. The ranks have then synchronized already, and their gradients are terms
    #: that need only be added.
    piggyback: Piggyback | None = None

    @staticmethod
    def plain() -> "GradientReducer":
        return GradientReducer(FP32, Average, False, 1.0, None, True)

    def for_a_tape(self) -> "GradientReducer":
        """Return a reducer that suits a tape.

        A tape needs this step's sums at once, so its strategy is an allreduce. It cannot run the optimizer
        before quantization, so it uses 4 bits in place of fewer.
        """
        return replace(self, wire=CODES[4] if self.wire.low_bit else self.wire, async_strategy=None)

    def register_local(self, variable: Any) -> None:
        """Keep this variable's gradient on its rank, and expect the variable to differ from the others'."""
        self.local.add(variable_id(variable))
        jobs.current().local_ids.add(variable_id(variable))

    def is_local(self, source: Any) -> bool:
        return isinstance(unwrapped(source), tf.Variable) and variable_id(source) in self.local

    def __call__(self, gradients: Sequence[Any], sources: Sequence[Any]) -> list[Any]:
        """Return the reduced gradients, which are the same on every rank except for local variables.

        An overflow on any rank gives NaN on all.
        """
        results = self.densified(gradients)
        if jobs.size() == 1:
            return results
        # Keras passes a float8 layer's new scales as their gradients, and combines those by their maximum.
        scales = [i for i, each in enumerate(sources) if is_overwritten(each) and results[i] is not None]
        places = [i for i, source in enumerate(sources) if not self.is_local(source) and i not in scales]
        reduced = self.sum_terms([results[i] for i in places], [unwrapped(sources[i]) for i in places])
        reduced += [allreduce(results[i], op=Max, name=f"scale {i}") for i in scales]
        places += scales
        own = 1 / jobs.size() if self.scale_local else 1
        by_place = dict(zip(places, reduced, strict=True))
        return [by_place[i] if i in by_place else scaled(each, own) for i, each in enumerate(results)]

    def densified(self, gradients: Sequence[Any]) -> list[Any]:
        dense = self.sparse_as_dense or self.async_strategy
        return [tf.convert_to_tensor(g) if dense and g is not None else g for g in gradients]

    def weight(self) -> Any:
        """Return the factor by which this rank's gradient is multiplied in the sum over the ranks."""
        if self.piggyback:
            return 1 if self.op is Average else jobs.size()
        return 1 / jobs.size() if self.op is Average else 1

    def completed(self, gradients: Sequence[Any], sources: Sequence[Any]) -> list[Any]:
        """Return the gradients, converted so that each is of one kind on all ranks: dense, sparse or None."""
        rows = zip(gradients, self._agreed_kinds(gradients), sources, strict=True)
        return [self._as_kind(*each) for each in rows]

    def exchange(
        self,
        values: Sequence[Any],
        variables: Sequence[tf.Variable],
        apply: Callable[[list[tf.Tensor]], T],
        watched: Sequence[Any],
        *,
        units: str = "",
        note: str = "",
    ) -> tuple[T, Any]:
        """Sum one value for each variable over the ranks, and call `apply` with the sums.

        If any sum is not finite, all are NaN, except in a shared step's uncompressed allreduce. Return the
        result of `apply`, and the tensor of the ranks' sync, which other collectives can wait for.
        """
        replica, strategy, piggyback = jobs.current().replica, None, self._pending_piggyback()
        if variables:
            if options := dict(self.async_strategy or {}):
                xla.refuse(f"the strategy {options['name']} works on the host")
            # `stand_in` needs the optimizer's own steps, not gradients.
            if options.get("stand_in") and not units:
                options["stand_in"] = False
            room = 0 if piggyback is None else piggyback.shape[0]
            strategy = replica.strategy(variables, self.wire, controls=room, units=units, **options)
        place = f"the gradient exchange{f' of {self.name}' if self.name else ''}{note}"
        place += f": {describe(list(variables))}, {self.op.value}, {self.wire.name}"
        watch = drift.Watch.of([source for source in watched if isinstance(source, tf.Variable)])
        filler = JoinFiller(send_zeros, (strategy and strategy.identity,), not tf.executing_eagerly())
        with nullcontext() if self.piggyback else watch.before(place, filler) as synced:
            # This is inside the block so that nothing is sent before the ranks have synchronized.
            sent = list(map(tf.identity, values))
        if strategy is None:
            return apply([]), synced

        def checked(sums: Sums) -> T:
            values = sums.values
            if self.piggyback and strategy.synchronous and not self.wire.compressed:
                return apply(values)  # As on one machine, only the values that overflowed are not finite.
            # Pass NaN instead of skipping the step, because Keras's loss scaling looks for it.
            return apply(xla.choose(sums.usable, values, lambda: [each * math.nan for each in values]))

        carried = (
            {"piggyback": piggyback}
            if piggyback is not None and piggyback.shape[0] <= strategy.controls
            else {}
        )
        outcome = replica.step(strategy, Update(sent, checked), carried)
        if self.piggyback:
            self.piggyback.sums = outcome.controls.get("piggyback", self.piggyback.sums)
            self.piggyback.round_trips += strategy.synchronous
        return outcome.result, synced

    def _pending_piggyback(self) -> tf.Tensor | None:
        """Return the small sums that have not been sent yet, if this exchange can carry them.

        It cannot from within a branch, or under an asynchronous strategy.
        """
        values = self.piggyback.values if self.piggyback and self.piggyback.sums is None else None
        is_here = values is not None and values.graph is tf.compat.v1.get_default_graph()
        return values if is_here and not self.async_strategy else None

    def sum_terms(self, gradients: list[Any], sources: list[Any]) -> list[Any]:
        """Return the sums over the ranks of the gradients, each times this rank's `weight`."""
        results, weight = self.completed(gradients, sources), self.weight()
        gaps = [index for index, each in enumerate(results) if each is None]
        # An eager step may lack different gradients each time. Sending zeros for those lets all steps use the
        # same exchange.
        sent = (tf.Tensor, type(None)) if tf.executing_eagerly() else tf.Tensor
        # Backprop yields the last layer's gradient first.
        places = reversed(range(len(results)))
        bucketed = [i for i in places if isinstance(results[i], sent) and fits_buckets(sources[i])]
        # Dividing after the sum keeps small gradients from underflowing in half precision.
        before, afterwards = 1 / self.predivide, weight * self.predivide
        given = [tf.zeros_like(sources[i]) if i in gaps else scaled(results[i], before) for i in bucketed]

        def finish(sums: list[tf.Tensor]) -> list[tf.Tensor]:
            return [tf.cast(scaled(total, afterwards), g.dtype) for total, g in zip(sums, given, strict=True)]

        note = f", with None at {gaps}" if gaps else ""
        means, synced = self.exchange(given, [sources[i] for i in bucketed], finish, sources, note=note)
        for index, mean in zip(bucketed, means, strict=True):
            results[index] = None if index in gaps else mean
        with after(synced):
            for index in sorted(set(range(len(results))) - {*bucketed, *gaps}):
                own = scaled(results[index], weight)
                results[index] = self._sum_alone(own, f"gradient {index}")
        return results

    @staticmethod
    def _sum_alone(gradient: Any, name: str) -> Any:
        if isinstance(gradient, tf.IndexedSlices):
            xla.refuse(f"{name} is sparse, and sparse_as_dense is off")
        result = allreduce(gradient, op=Sum, name=name)
        # A GPU adds up repeated rows in no fixed order, which would let the replicas drift.
        if isinstance(result, tf.IndexedSlices) and jobs.current().devices.gpu is not None:
            return merged(result)
        return result

    @staticmethod
    def _agreed_kinds(gradients: Sequence[Any]) -> list[int]:
        """Return each gradient's kind.

        In an eager step the ranks agree on it, since a gradient may be missing on some only. A traced step
        cannot ask the other ranks, and takes its own kinds.
        """
        kinds: list[int] = [
            _Kind.missing if g is None else _Kind.sparse if isinstance(g, tf.IndexedSlices) else _Kind.dense
            for g in gradients
        ]
        if not tf.executing_eagerly():
            return kinds
        return allgather(tf.constant([kinds], tf.int32), "the gradient exchange").numpy().max(axis=0).tolist()

    def _as_kind(self, gradient: Any, kind: int, source: Any) -> Any:
        if kind == _Kind.dense:
            return tf.zeros_like(source) if gradient is None else tf.convert_to_tensor(gradient)
        if kind == _Kind.missing:
            return None
        if gradient is None:
            no_rows = tf.zeros((0, *source.shape[1:]), source.dtype)
            return tf.IndexedSlices(no_rows, tf.zeros(0, tf.int64), tf.shape(source))
        return tf.IndexedSlices(gradient.values, tf.cast(gradient.indices, tf.int64), gradient.dense_shape)


def send_zeros(strategy: StrategyId | None = None) -> None:
    if strategy:
        jobs.current().replica.send_zeros(strategy)


def scaled(gradient: Any, factor: Any) -> Any:
    if gradient is None or (not tf.is_tensor(factor) and factor == 1):
        return gradient
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(scaled(gradient.values, factor), gradient.indices, gradient.dense_shape)
    return gradient * tf.cast(factor, gradient.dtype)


def is_overwritten(variable: Any) -> bool:
    return bool(getattr(variable, "overwrite_with_gradient", False))


def fits_buckets(source: Any) -> bool:
    """Whether this source's gradient can go into a bucket.

    Buckets are float32 and have a fixed size, and each residual must belong to a variable.
    """
    return (
        isinstance(source, tf.Variable)
        and source.dtype in (tf.float32, tf.float16, tf.bfloat16)
        and source.shape.is_fully_defined()
    )


def merged(slices: tf.IndexedSlices) -> tf.IndexedSlices:
    """Add up the rows that share an index, in the same order on every rank."""
    with tf.device("CPU:0"):
        return scatter.merged(slices, on_gpu=False)
