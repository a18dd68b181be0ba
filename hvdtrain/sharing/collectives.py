"""One round of communication: all the sums and gathers that are ready, in as few messages as possible."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import tensorflow as tf

from hvdtrain.parallel.tensorflow.base_engine import OPERATIONS
from hvdtrain.parallel.tensorflow.graph_errors import on_host
from hvdtrain.sharing.layouts import Split
from hvdtrain.sharing.markers import Marker, Piggyback
from hvdtrain.sharing.rank import Rank, shape_list

#: A sum of more values gets its own message, because packing it would cost more than the round trip.
_LARGEST_PACKED = 1 << 16
#: An integer is sent as 6 digits of 12 bits, which float32 adds exactly over up to 4,096 ranks.
_DIGIT_BITS, _DIGITS = 12, 6
_FLOATS = (tf.float32, tf.float16, tf.bfloat16)


@dataclass(frozen=True)
class Reduce:
    operation: str


@dataclass(frozen=True)
class Gather:
    split: Split
    axes: int


@dataclass(frozen=True)
class FromChief:
    """Broadcasts rank 0's results of an op, because the op may have given other results on each rank."""


@dataclass(frozen=True)
class Gradients:
    """Exchanges a marker's `count` gradients.

    Those at `places` are partial sums, and the others have been summed already.
    """

    marker: Marker
    places: tuple[int, ...]
    count: int


Collective: TypeAlias = Reduce | Gather | FromChief | Gradients
_Call: TypeAlias = tuple[Collective, list[tf.Tensor]]


def run_round(rank: Rank, calls: Sequence[_Call]) -> list[Sequence[tf.Tensor]]:
    """Return each call's results. Every rank has the same calls, in the same order."""
    results: dict[int, Sequence[tf.Tensor]] = {}
    sums = {
        i: (call.operation, given[0]) for i, (call, given) in enumerate(calls) if isinstance(call, Reduce)
    }
    packed = {i: _as_floats(rank, *each) for i, each in sums.items() if _can_be_packed(rank, *each)}
    # Only a sum of known size can be packed with the gradients. The others share a separate message.
    waiting = {i: _as_floats(rank, *each) for i, each in sums.items() if _is_of_unknown_size(*each)}
    piggyback = Piggyback(tf.concat(list(packed.values()), 0) if packed else None)
    for index, (call, given) in enumerate(calls):
        if isinstance(call, Gradients):
            results[index] = _exchange_gradients(call, given, piggyback)
        elif isinstance(call, FromChief):
            results[index] = _from_chief(rank, given)
        elif index in sums and index not in packed | waiting:
            results[index] = [_reduce_alone(rank, *sums[index])]
    rank.round_trips += piggyback.round_trips
    totals: dict[int, tf.Tensor] = {}
    if packed and piggyback.sums is not None:
        totals = _unpacked(piggyback.sums, packed)
    else:
        waiting |= packed
    if waiting:
        totals |= _unpacked(_reduce_alone(rank, "Sum", tf.concat(list(waiting.values()), 0)), waiting)
    results |= {index: [_from_floats(rank, *sums[index], total)] for index, total in totals.items()}
    gathers = {i: (call, given[0]) for i, (call, given) in enumerate(calls) if isinstance(call, Gather)}
    results |= {index: [whole] for index, whole in _gather_all(rank, gathers).items()}
    return [results[index] for index in range(len(calls))]


def _exchange_gradients(call: Gradients, terms: list[tf.Tensor], piggyback: Piggyback) -> list[tf.Tensor]:
    if call.marker.update:
        call.marker.update(terms[: call.count], piggyback if call.places else None)
        return []
    assert call.marker.sum
    given = dict(zip(call.places, terms, strict=True))
    sums = call.marker.sum([given.get(place) for place in range(call.count)], piggyback)
    return [sums[place] for place in call.places]


def _can_be_packed(rank: Rank, operation: str, term: tf.Tensor) -> bool:
    if not term.shape.is_fully_defined() or term.dtype not in (*_FLOATS, tf.int32, tf.int64, tf.bool):
        return False
    copies = (1 if operation == "Sum" else rank.size) * (_DIGITS if term.dtype.is_integer else 1)
    return 0 < term.shape.num_elements() * copies <= _LARGEST_PACKED


def _is_of_unknown_size(operation: str, term: tf.Tensor) -> bool:
    return operation == "Sum" and term.dtype in _FLOATS and not term.shape.is_fully_defined()


def _unpacked(total: tf.Tensor, vectors: dict[int, tf.Tensor]) -> dict[int, tf.Tensor]:
    """Split the sum of the concatenated `vectors` into the sum of each one."""
    lengths = [shape_list(each, 1)[0] for each in vectors.values()]
    return dict(zip(vectors, tf.split(total, lengths, num=len(vectors)), strict=True))


def _as_floats(rank: Rank, operation: str, term: tf.Tensor) -> tf.Tensor:
    """Encode a term as a float32 vector, so that a plain sum over the ranks carries out the reduction.

    For any operation but a sum, each rank fills its own row of a table of zeros, and `_from_floats` reduces
    the rows.
    """
    if term.dtype.is_integer:
        shifted = tf.bitwise.right_shift(tf.cast(tf.reshape(term, [-1, 1]), tf.int64), _shifts())
        masks = tf.constant([2**_DIGIT_BITS - 1] * (_DIGITS - 1) + [-1], tf.int64)
        term = tf.bitwise.bitwise_and(shifted, masks)
    flat = tf.reshape(tf.cast(term, tf.float32), [-1])
    if operation == "Sum":
        return flat
    return tf.pad(flat, [[rank.index * flat.shape[0], (rank.size - 1 - rank.index) * flat.shape[0]]])


def _from_floats(rank: Rank, operation: str, term: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
    if term.dtype.is_integer:
        digits = tf.cast(tf.reshape(total, [-1, _DIGITS]), tf.int64)
        total = tf.reduce_sum(digits * tf.bitwise.left_shift(tf.constant(1, tf.int64), _shifts()), 1)
    if operation != "Sum":
        total = OPERATIONS[operation].along_axis(tf.reshape(total, [rank.size, -1]), axis=0)
    return tf.cast(tf.reshape(total, tf.shape(term)), term.dtype)


def _shifts() -> tf.Tensor:
    return tf.constant([_DIGIT_BITS * each for each in range(_DIGITS)], tf.int64)


def _reduce_alone(rank: Rank, operation: str, term: Any) -> tf.Tensor:
    rank.round_trips += 1
    wide = tf.cast(
        term, tf.int32 if term.dtype.is_bool else tf.float32 if term.dtype in _FLOATS else term.dtype
    )
    return tf.cast(rank.engine.allreduce(wide, OPERATIONS[operation]), term.dtype)


def _gather_all(rank: Rank, gathers: dict[int, tuple[Gather, tf.Tensor]]) -> dict[int, tf.Tensor]:
    """Gather tensors in one message for each dtype.

    Each tensor becomes a matrix with one line for each row of the batch, and the matrices are sent side by
    side.
    """
    lines = {index: _Lines(rank, *each) for index, each in gathers.items()}
    results: dict[int, tf.Tensor] = {}
    for dtype in dict.fromkeys(each.own.dtype for each in lines.values()):
        group = {index: each for index, each in lines.items() if each.own.dtype == dtype}
        rank.round_trips += 1
        whole = rank.engine.allgather(tf.concat([each.own for each in group.values()], 1), rank.counts)
        parts = tf.split(whole, [each.width for each in group.values()], 1, num=len(group))
        results |= {index: each.whole(part) for (index, each), part in zip(group.items(), parts, strict=True)}
    return results


class _Lines:
    """A split tensor as a matrix with one line for each row of the batch.

    Types of four or eight bytes are bitcast to float32, so that they can share a message.
    """

    def __init__(self, rank: Rank, gather: Gather, tensor: tf.Tensor) -> None:
        shape, (axis, blocks) = shape_list(tensor, gather.axes), (gather.split.axis, gather.split.blocks)
        per_row = shape[axis] // (rank.length * blocks)
        self._before, self._after = math.prod(shape[:axis]) * blocks, per_row * math.prod(shape[axis + 1 :])
        self._shape = [*shape[:axis], blocks * per_row * rank.total, *shape[axis + 1 :]]
        self._dtype, self._total, self._is_in_order = tensor.dtype, rank.total, (axis, blocks) == (0, 1)
        self._words = (
            tensor.dtype.size // 4 if tensor.dtype.size in (4, 8) and not tensor.dtype.is_complex else 0
        )
        if not self._is_in_order:
            tensor = tf.transpose(tf.reshape(tensor, [self._before, rank.length, self._after]), [1, 0, 2])
        self.width = self._before * self._after * max(self._words, 1)
        self.own = tf.reshape(
            tf.bitcast(tensor, tf.float32) if self._words else tensor, [rank.length, self.width]
        )

    def whole(self, lines: tf.Tensor) -> tf.Tensor:
        if self._words:
            lines = tf.bitcast(tf.reshape(lines, [-1, 2]) if self._words == 2 else lines, self._dtype)
        if not self._is_in_order:
            lines = tf.transpose(tf.reshape(lines, [self._total, self._before, self._after]), [1, 0, 2])
        return tf.reshape(lines, self._shape)


def _from_chief(rank: Rank, tensors: list[tf.Tensor]) -> Sequence[tf.Tensor]:
    if all(each.shape.is_fully_defined() and each.dtype.is_numeric for each in tensors):
        rank.round_trips += len(tensors)
        return [rank.engine.broadcast(each, 0) for each in tensors]
    rank.round_trips += 1
    world, results = rank.engine.world, list[tf.Tensor]()

    def send(*given: tf.Tensor) -> Any:
        return world.broadcast([each.numpy() for each in given])

    def call() -> tf.Tensor:
        results.extend(on_host(send, tensors, [each.dtype for each in tensors], "from_chief"))
        return results[0]

    rank.engine.in_turn(call)
    return results
