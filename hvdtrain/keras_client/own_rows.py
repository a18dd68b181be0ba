"""Makes a script's tf.data pipeline decode only this rank's rows of each batch.

The other ranks' rows are filled with copies of this rank's. So the later maps see batches of the usual shape,
and draw the random numbers that they draw on one machine. The step then cuts its rows out as from any batch.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import tensorflow as tf

from hvdtrain import job as jobs
from hvdtrain.patches import compat, pipelines
from hvdtrain.patches.pipelines import BATCHES, MAPS, RELAYS, Dataset, input_of, kind
from hvdtrain.sharing.batches import edges_of
from hvdtrain.sharing.row_by_row import goes_row_by_row

_DECODERS = {"ReadFile", "DecodeImage", "DecodeJpeg", "DecodePng", "DecodeBmp", "DecodeGif", "DecodeWav"}
VARIABLE_OPS = {"ReadVariableOp", "AssignVariableOp", "AssignAddVariableOp"}


class Plan(NamedTuple):
    """A pipeline, cut where its decoding begins."""

    source: Dataset
    #: The nodes that decode an element, and draw no random numbers.
    decoding: list[Dataset]
    #: All the nodes after those, with the one that makes batches of this `size`.
    later: list[Dataset]
    size: int


def plan_for(given: Dataset) -> Plan | str:
    """Return the plan, or else a phrase that names what prevents one, or "" if nothing is decoded."""
    if not any(map(_decodes, pipelines.nodes(given))):
        return ""
    after, batch = _chain(given, lambda node: kind(node) in (*MAPS, *RELAYS))
    if kind(batch) not in BATCHES:
        return _named(batch)
    before, source = _chain(input_of(batch), lambda node: kind(node) in (*MAPS, *RELAYS))
    pure = next((i for i, node in enumerate(before) if not _is_pure(node)), len(before))
    if not any(map(_decodes, before[:pure])):
        return _named(before[pure] if any(map(_decodes, before)) else source)
    if not all(_is_plain(each) for each in tf.nest.flatten(source.element_spec)):
        return f"{_named(source)}, whose elements vary in shape"
    if not all(isinstance(each, tf.TensorSpec) for each in tf.nest.flatten(given.element_spec)):
        return "its ragged or sparse tensors"
    if mixing := next((n for n in after if kind(n) in MAPS and not _goes_row_by_row(n)), None):
        return f"{_named(mixing)} after the batch, which may mix rows"
    return Plan(source, before[:pure], [*before[pure:], batch, *after], pipelines.batch_size(batch))


def through(functions: Sequence[Callable[[Any], Any]], element: Any) -> Any:
    for function in functions:
        element = function(element)
    return element


def decoded_and_filled(own: Dataset, decode: Callable[[Any], Any], parallel_calls: int | None) -> Dataset:
    """Decode this rank's elements, and repeat them to fill the batch. `own` has (repeat count, element)."""
    plain = tf.autograph.experimental.do_not_convert
    decoded = own.map(plain(lambda times, element: (times, decode(element))), parallel_calls)
    return decoded.flat_map(plain(lambda times, element: Dataset.from_tensors(element).repeat(times)))


class ShardedDecoder:
    """Wraps a pipeline so that it decodes only this rank's rows once `decode_own_rows` has been called.

    The first batch of each pass is always decoded whole.
    """

    def __init__(self, given: Dataset) -> None:
        self.dataset, self.fallback_reason, self.decodes_own_rows = given, "", False
        self._narrow: tf.Variable | None = None
        if isinstance(plan := plan_for(given), str):
            self.fallback_reason = plan
            return
        self.dataset = self._decode_own_rows(plan.source, plan.decoding, plan.size)
        for node in plan.later:
            self.dataset = pipelines.moved(node, self.dataset)

    @property
    def can_shard(self) -> bool:
        return self._narrow is not None

    def explain_the_wait(self) -> str:
        return self.fallback_reason and f"which every rank decodes in full because of {self.fallback_reason}"

    def decode_own_rows(self) -> None:
        if self._narrow is not None and not self.decodes_own_rows:
            self.decodes_own_rows = True
            self._narrow.assign(True)

    def _decode_own_rows(self, source: Dataset, decoding: list[Dataset], size: int) -> Dataset:
        with tf.device("CPU:0"):
            self._narrow = decodes_own_rows = tf.Variable(False, trainable=False)
        maps = [node for node in decoding if kind(node) in MAPS]

        def own_rows(index: tf.Tensor, batch: Any) -> Dataset:
            """Yield (repeat count, row). The repeats fill the other ranks' places."""
            total = tf.shape(tf.nest.flatten(batch)[0])[0]
            narrows = decodes_own_rows & (index > 0) & (total >= jobs.size())
            first, end = edges_of(total, [1] * jobs.size())[jobs.rank() : jobs.rank() + 2]
            start, length = tf.where(narrows, first, 0), tf.where(narrows, end - first, total)
            places, later = tf.range(length), total - start - length
            times = 1 + tf.where(places == 0, start, 0) + tf.where(places == length - 1, later, 0)
            own = tf.nest.map_structure(lambda part: part[start : start + length], batch)
            return Dataset.from_tensor_slices((tf.cast(times, tf.int64), own))

        own = source.batch(size).enumerate().flat_map(tf.autograph.experimental.do_not_convert(own_rows))
        calls = next(filter(None, map(pipelines.parallel_calls, maps)), None)
        filled = decoded_and_filled(own, partial(through, list(map(pipelines.function_of, maps))), calls)
        if (count := int(decoding[-1].cardinality())) != tf.data.UNKNOWN_CARDINALITY:
            filled = filled.apply(tf.data.experimental.assert_cardinality(count))
        return filled.with_options(decoding[-1].options())


def shuffle_before_decoding(original: Callable, dataset: Dataset, *args: Any, **kwargs: Any) -> Dataset:
    """The hook on `Dataset.shuffle`, which moves a shuffle ahead of the maps that decode.

    A shuffle picks by position alone, so the examples and their order stay the same.
    """
    if not (jobs.is_distributed() and tf.executing_eagerly()):
        return original(dataset, *args, **kwargs)
    maps, source = _chain(dataset, lambda node: kind(node) in (*MAPS, *RELAYS) and _is_pure(node))
    if not any(map(_decodes, maps)):
        return original(dataset, *args, **kwargs)
    shuffled = original(source, *args, **kwargs)
    for node in maps:
        shuffled = pipelines.moved(node, shuffled)
    return shuffled


def _chain(node: Dataset, belongs: Callable[[Dataset], bool]) -> tuple[list[Dataset], Dataset]:
    """Return the chain of nodes that `belongs` accepts and that ends at `node`, in order, and its input."""
    chain: list[Dataset] = []
    while belongs(node):
        chain.insert(0, node)
        node = input_of(node)
    return chain, node


def _decodes(node: Dataset) -> bool:
    return any(_DECODERS & compat.ops_in(graph) for graph in pipelines.graphs(node))


def _is_pure(node: Dataset) -> bool:
    return not any(map(compat.stateful_ops, pipelines.graphs(node)))


def _is_plain(spec: Any) -> bool:
    return isinstance(spec, tf.TensorSpec) and spec.shape.is_fully_defined()


def _named(node: Dataset) -> str:
    if kind(node) not in MAPS:
        return f"its {kind(node)} node"
    return "a map" if _is_pure(node) else "a map that draws random numbers or runs Python"


def _goes_row_by_row(node: Dataset) -> bool:
    """Whether a map treats each row by itself.

    It may use variables: Keras's random layers keep their seeds there, which advance alike on all ranks.
    """
    (graph,) = pipelines.graphs(node)
    inputs = len(tf.nest.flatten(input_of(node).element_spec, expand_composites=True))
    return not compat.stateful_ops(graph) - VARIABLE_OPS and goes_row_by_row(graph, inputs)
