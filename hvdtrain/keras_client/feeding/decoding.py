"""Has every rank decode its own rows of a tf.data pipeline, so that paths travel and not pixels.

Rank 0 runs the pipeline as far as the decoding, and so decides what is in each batch. Every rank runs a copy
of the rest on its own elements, in the way that `own_rows.py` describes.
"""

import itertools
import os
import queue
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from hvdtrain.cluster import World
from hvdtrain.cluster.world import name_ranks
from hvdtrain.data.allocator import reuse_freed_memory
from hvdtrain.job import Job
from hvdtrain.keras_client import own_rows
from hvdtrain.keras_client.batches import Held, fingerprint
from hvdtrain.keras_client.feeding import files
from hvdtrain.keras_client.feeding.graph_functions import GraphFunction
from hvdtrain.patches import compat, pipelines
from hvdtrain.patches.pipelines import BATCHES, MAPS, Dataset, input_of, kind
from hvdtrain.sharing.batches import BatchSharder, Supply, edges_of
from hvdtrain.sharing.graph import STATEFUL_DRAWS
from hvdtrain.workers import CannotSend
from hvdtrain.workers.errands import Answer, ErrandFailed

#: How many batches ahead of the current one the ranks are sent their elements.
_BATCHES_AHEAD = 2
#: Stateful ops that give the same results on all ranks, provided that each rank runs them equally often.
_REPEATABLE = {*own_rows.VARIABLE_OPS, *STATEFUL_DRAWS, "RandomShuffle", "Multinomial", "RngReadAndSkip"}
_REPEATABLE |= {"SampleDistortedBoundingBox", "SampleDistortedBoundingBoxV2", "RandomGamma"}


class _Stage(NamedTuple):
    """One stage of the pipeline: a map, or the batching stage if `function` is None."""

    function: GraphFunction | None
    parallel_calls: int | None
    size: int = 0
    drops_remainder: bool = False


class Decoder:
    """One rank's copy of the pipeline, from the decoding on. It is given elements, and returns batches."""

    def __init__(self, decoding: _Stage, later: Sequence[_Stage], window: int) -> None:
        """`window` is how many of the latest batches are kept, since rank 0 may still ask for them."""
        assert decoding.function
        self._decode, self._window, spec = decoding.function, window, decoding.function.input_spec
        self._pass = current = _Pass()
        rows = [tf.TensorSpec([None, *each.shape], each.dtype) for each in tf.nest.flatten(spec)]
        signature = tf.TensorSpec([None], tf.int64), tf.nest.pack_sequence_as(spec, rows)
        submitted = Dataset.from_generator(
            lambda: iter(current.waiting.get, None), output_signature=signature
        )
        elements = submitted.flat_map(tf.autograph.experimental.do_not_convert(_elements))
        dataset = own_rows.decoded_and_filled(elements, self._decode, decoding.parallel_calls)
        for stage in later:
            if stage.function:
                dataset = dataset.map(_as_map(stage.function), stage.parallel_calls)
            else:
                dataset = dataset.batch(stage.size, stage.drops_remainder, stage.parallel_calls)
        self._dataset = dataset.prefetch(_BATCHES_AHEAD)
        weakref.finalize(self, current.end)

    def try_on(self, world: World, folder: str, element: Any) -> list[Any]:
        """Decode one element, and return each rank's fingerprint of it, or None for a failure. Collective."""
        files.enter(folder)
        try:
            own = fingerprint(tf.function(self._decode, autograph=False)(element))
        except tf.errors.OpError:
            own = None
        return world.allgather(own)

    def end(self) -> None:
        self._pass.end()

    def begin(self) -> None:
        self._pass.begin(self._dataset)

    def submit(self, is_last: bool, rows: tuple[np.ndarray, Any] | None) -> None:
        """Queue one batch's elements. `rows` is (repeat counts, elements), or None if there are none."""
        current = self._pass
        if rows:
            current.waiting.put(rows)
            current.submitted += 1
        if is_last:
            current.waiting.put(None)
        if current.submitted - self._window > current.taken:  # Rank 0 has skipped batches.
            self.take(current.submitted - self._window - 1)

    def take(self, number: int) -> Any:
        """Return a batch, and forget those that are too old to be asked for."""
        current = self._pass
        while current.taken <= number:
            with pipelines.starting_batch_threads():
                current.batches[current.taken] = next(current.iterator)
            current.batches.pop(current.taken - self._window, None)
            current.taken += 1
            if current.taken == 1:
                reuse_freed_memory()
        return current.batches[number]


def _open_decoder(world: World, *arguments: Any) -> Decoder:
    with world.raise_together():
        try:
            decoder = Decoder(*arguments)
        except (ValueError, TypeError, tf.errors.OpError) as error:  # As when a host lacks one of its ops.
            raise CannotSend(f"the pipeline cannot be copied ({str(error).splitlines()[0]})") from None
    return decoder


class _Pass:
    """A decoder's state during one pass over the data."""

    def __init__(self) -> None:
        self.waiting: queue.SimpleQueue = queue.SimpleQueue()
        self.iterator: Iterator[Any] = iter(())
        self.batches: dict[int, Any] = {}
        self.submitted = self.taken = 0

    def begin(self, dataset: Dataset) -> None:
        self.waiting, self.submitted, self.taken = queue.SimpleQueue(), 0, 0
        self.iterator = iter(dataset)

    def end(self) -> None:
        self.waiting.put(None)  # TensorFlow cannot delete an iterator whose generator is waiting.
        self.iterator, self.batches = iter(()), {}


def _elements(times: tf.Tensor, rows: Any) -> Dataset:
    return Dataset.from_tensor_slices((times, rows))


def _as_map(function: GraphFunction) -> Any:
    is_unpacked = type(function.input_spec) is tuple
    return tf.autograph.experimental.do_not_convert(
        lambda *parts: function(parts if is_unpacked else parts[0])
    )


class _Elements(NamedTuple):
    """The undecoded elements of one batch, as arrays."""

    rows: Any
    total: int
    #: Whether the workers can decode theirs. If not, rank 0 decodes them all.
    are_shared: bool


class SharedDecoding:
    """Rank 0's side of the shared decoding. Keras iterates over it in place of the data set."""

    def __init__(self, job: Job, given: Dataset, plan: own_rows.Plan, per_call: int) -> None:
        """Raises `CannotSend` if the workers cannot run the pipeline."""
        self._job, self._size, self.element_spec = job, plan.size, given.element_spec
        #: Why rank 0 has fallen back to decoding whole batches. It is empty while the ranks share the work.
        self.fallback_reason = ""
        self._has_tried, self._cut = False, BatchSharder(job.world, None)
        #: Maps the hash of a path to a bit mask of the hosts that have been asked about that file.
        self._asked: dict[int, int] = {}
        maps = [node for node in plan.decoding if kind(node) in MAPS]
        spec, calls = plan.source.element_spec, next(filter(None, map(pipelines.parallel_calls, maps)), None)
        decode = GraphFunction.trace(
            partial(own_rows.through, list(map(_function_of, maps))), spec, plan.decoding[-1].element_spec
        )
        later = [_stage(node) for node in plan.later if kind(node) in (*MAPS, *BATCHES)]
        self._drops_remainder = any(each.drops_remainder for each in later)
        functions = [decode, *(each.function for each in later if each.function)]
        self._captured = [each for function in functions for each in function.captured]
        assert job.workers
        if (paths := decode.paths_read()) is None and job.workers.rows.spans_hosts:
            raise CannotSend("it reads files within a branch, which the other hosts may not have")
        checks_files = bool(paths and paths.outputs and job.workers.rows.spans_hosts)
        self._errands = job.workers.errands if checks_files else None

        def with_paths(*parts: Any) -> Any:
            element = parts if type(spec) is tuple else parts[0]
            return element, paths(element) if paths and checks_files else ()

        source = plan.source.map(tf.autograph.experimental.do_not_convert(with_paths))
        self._source = source.batch(plan.size).prefetch(1)
        window = 2 * _BATCHES_AHEAD + per_call
        self._decoder = job.everywhere(
            _open_decoder, job.world, _Stage(decode, calls), later, window, keeps=True, is_checked=True
        )

    def __iter__(self) -> "_Batches":
        # Create the iterator here, and not lazily: each one advances a shuffle to its next order, even if
        # Keras never reads it.
        return _Batches(self._batches(iter(self._source)), self.element_spec)

    def _batches(self, source: Iterator[Any]) -> Iterator[Any]:
        job, decoder = self._job, self._decoder
        assert job.workers
        job.everywhere(decoder.end)
        # Another pipeline may have advanced the seeds in these variables, so they are sent again.
        job.workers.originals.note_writes(self._captured)
        job.everywhere(decoder.begin)
        submitted: deque[tuple[int, _Elements]] = deque()
        for number, elements in enumerate(self._checked(self._elements(source))):
            self._submit(elements)
            submitted.append((number, elements))
            if len(submitted) > _BATCHES_AHEAD:
                yield self._taken(*submitted.popleft())
        job.everywhere(decoder.submit, True, None)
        for number, elements in submitted:
            if elements.total == self._size or not self._drops_remainder:
                yield self._taken(number, elements)

    def _elements(self, source: Iterator[Any]) -> Iterator[tuple[Any, np.ndarray]]:
        """Each batch's elements, and a table of the files that each one reads."""
        while True:
            with pipelines.starting_batch_threads():
                batch = next(source, None)
            if batch is None:
                return
            rows, paths = tf.nest.map_structure(lambda each: each.numpy(), batch)
            if not self._has_tried:
                self._try(tf.nest.map_structure(lambda each: each[0], batch[0]))
            yield rows, np.array(paths, object).T

    def _try(self, element: Any) -> None:
        self._has_tried, world = True, self._job.world
        results = self._job.everywhere(self._decoder.try_on, world, os.getcwd(), element)
        if others := [rank for rank, each in enumerate(results) if each != results[0]]:
            self.fallback_reason = f"{name_ranks(others, world.hosts)} cannot decode the same files"

    def _checked(self, batches: Iterator[tuple[Any, np.ndarray]]) -> Iterator[_Elements]:
        """Check that other hosts have the same files, one batch ahead so that rank 0 need not wait."""
        asked = ((rows, self._ask(paths)) for rows, paths in batches)
        for current, _ in itertools.pairwise(itertools.chain(asked, [None])):
            assert current
            rows, answers = current
            for rank, answer in answers:
                try:
                    problem = files.first_difference(answer.result())
                    problem = problem and f"has another version of {problem}"
                except ErrandFailed as error:
                    problem = f"cannot read a file ({error})"
                if problem and not self.fallback_reason:
                    self.fallback_reason = f"{self._job.world.hosts[rank]} {problem}"
            count = len(tf.nest.flatten(rows)[0])
            yield _Elements(rows, count, count >= self._job.world.size and not self.fallback_reason)

    def _ask(self, paths: np.ndarray) -> list[tuple[int, Answer]]:
        world, answers = self._job.world, list[tuple[int, Answer]]()
        if not self._errands or self.fallback_reason:
            return answers
        for rank in (rank for rank, host in enumerate(world.hosts) if host != world.host):
            start, end = _own_range(len(paths), world.size, rank)
            bit = 1 << world.hosts.index(world.hosts[rank])
            if new := [x for x in paths[start:end].ravel() if not self._asked.get(hash(x), 0) & bit]:
                self._asked.update({hash(x): self._asked.get(hash(x), 0) | bit for x in new})
                answers.append((rank, self._errands.ask(rank, files.stamps_of, os.getcwd(), new)))
        return answers

    def _submit(self, elements: _Elements) -> None:
        workers, total = self._job.workers, elements.total
        assert workers

        def own(rank: int) -> tuple[np.ndarray, Any] | None:
            if rank and self.fallback_reason:
                return None
            # A worker also decodes a batch that is too short to share, so that its random number generators
            # stay in step with rank 0's.
            start, end = (
                _own_range(total, workers.world.size, rank) if rank or elements.are_shared else (0, total)
            )
            times = np.ones(end - start, np.int64)
            times[0] += start
            times[-1] += total - end
            return times, tf.nest.map_structure(lambda each: each[start:end], elements.rows)

        workers.call(self._decoder.submit, total < self._size, own=own)

    def _taken(self, number: int, elements: _Elements) -> Any:
        batch = self._decoder.take(number)
        if not elements.are_shared:
            return batch
        supply = Supply(held=partial(self._decoder.take, number))
        return Held(self._cut(batch)._replace(whole=None, supply=supply))


class _Batches:
    """An iterator with an `element_spec`, like tf.data's own."""

    def __init__(self, batches: Iterator[Any], element_spec: Any) -> None:
        self._batches, self.element_spec = batches, element_spec

    def __iter__(self) -> "_Batches":
        return self

    def __next__(self) -> Any:
        return next(self._batches)


def _own_range(rows: int, ranks: int, rank: int) -> tuple[int, int]:
    """Return the start and end of a rank's rows. The range has at least one row."""
    start, end = edges_of(rows, [1] * ranks)[rank : rank + 2]
    return start, max(end, start + 1)


def _stage(node: Dataset) -> _Stage:
    calls = pipelines.parallel_calls(node)
    if kind(node) in BATCHES:
        return _Stage(None, calls, pipelines.batch_size(node), pipelines.drops_remainder(node))
    (graph,) = pipelines.graphs(node)
    if pipelines.calls_python(graph):
        raise CannotSend("a map after the decoding runs Python")
    if foreign := (compat.stateful_ops(graph) - _REPEATABLE) | (compat.ops_in(graph) & {"ReadFile"}):
        raise CannotSend(f"a map after the decoding has the op {min(foreign)}")
    return _Stage(_function_of(node), calls)


def _function_of(node: Dataset) -> GraphFunction:
    return GraphFunction.of(pipelines.traced_function(node), input_of(node).element_spec, node.element_spec)
