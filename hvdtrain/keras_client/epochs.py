"""A script's data, epoch by epoch, through Keras's own iterator and adapters."""

import itertools
import weakref
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from hvdtrain import job as jobs
from hvdtrain.job.sync import Request
from hvdtrain.keras_client.batches import Filler, Turns, fingerprint
from hvdtrain.keras_client.data_read import DataRead, are_arrays, can_be_summarized
from hvdtrain.keras_client.feeding.feed import Feed
from hvdtrain.keras_client.input_watch import InputWatch
from hvdtrain.keras_client.own_rows import ShardedDecoder
from hvdtrain.keras_client.scale_up import OwnBatches
from hvdtrain.keras_client.state import ModelState
from hvdtrain.keras_client.steps import overrides
from hvdtrain.patches import compat, fit_internals, pipelines
from hvdtrain.patches.keras_classes import classes

#: About this many values of each array are compared between the ranks before a pass.
_COMPARED = 1 << 22


class Call(NamedTuple):
    """One call of a step function: the step numbers that callbacks get, and where its batches come from."""

    first: int
    last: int
    batches: Iterator[Any]
    #: Whether another call is certain to follow on the same iterator.
    has_more: bool = False
    #: Whether only this rank's rows of the batches may be real, and the rest filler. See `own_rows.py`.
    has_own_rows: bool = False
    #: The element spec that Keras would trace the step for, or None if it would use the batch's shapes.
    spec: Any = None
    #: Whether the epoch will ask this iterator for more, if only to find that the data have ended.
    reads_on: bool = False
    #: The most batches that the call takes.
    steps: int = 1
    #: Under `scale_up`, how many of the script's batches make up this step, if this rank has read them all.
    turns: int = 0
    #: Records each batch for a rerun to compare, if the fit is stored.
    read: DataRead | None = None


@dataclass(frozen=True)
class Source:
    """What is known of the data that a pass reads."""

    #: A fingerprint of the data: ranks with the same one will read the same batches. None if it is unknown.
    contents: tuple[int, ...] | None = None
    #: Why the ranks' batches may differ although they read the same data, if they may.
    randomness: str = ""
    #: Whether the data come from Python or from a random map, so that each rank may augment them differently.
    may_augment: bool = False
    decoder: ShardedDecoder | None = None
    #: Under `hvdtrain run`, whether each pass has the same rows, so that a host should cache those it gets.
    rows_come_again: bool = False
    watch: InputWatch | None = None
    #: Tells whether each rank now makes only a part of the input.
    is_shared: Callable[[], bool] = bool


class Epochs:
    def __init__(self, model: keras.Model, state: ModelState | None, iterator: Any, kind: str) -> None:
        self._model, self._iterator, self._per_call = model, iterator, fit_internals.steps_per_call(model)
        self._is_sharded = bool(state and state.options.is_sharded(kind) and jobs.is_distributed())
        given = getattr(iterator.data_adapter, "py_dataset", None)
        self._own_batches = given if isinstance(given, OwnBatches) else None
        #: The batches in one step: `_turns` counts the script's, and `_group` those this rank reads.
        self._turns = jobs.size() if self._is_sharded and state and state.options.scale_up else 1
        self._group = 1 if self._own_batches is not None else self._turns
        self._traces_specs = bool(state) and fit_internals.traces_specs(model, kind)
        self.source: Source = getattr(iterator, "source", Source())
        self._read: DataRead | None = getattr(iterator, "data_read", None)
        #: Whether the only way to reach the start of an epoch is to read through the one before it.
        self.is_stream = getattr(iterator, "runs_python", False) or fit_internals.goes_on_between_epochs(
            iterator
        )
        #: A context manager around the reading of a batch, which swallows the end of the data.
        self.reading = iterator.catch_stop_iteration
        self._latest: weakref.ref | None = None
        iterator.reset()

    @property
    def length(self) -> int | None:
        return self._iterator.num_batches and -(-self._iterator.num_batches // self._group)

    @property
    def batches_per_epoch(self) -> int | None:
        """The number of batches as the script counts them. Under `scale_up`, a step takes several."""
        return self._iterator.num_batches if self._own_batches is None else self._own_batches.total

    def numbers_for_callbacks(self, call: Call) -> list[tuple[int, int]]:
        """The numbers for each `on_train_batch_begin` and `on_train_batch_end` that a call stands for."""
        if self._turns == 1:
            return [(call.first, call.last)]
        first = call.first * self._turns
        count = call.turns or min(self._turns, (self.batches_per_epoch or 2**62) - first)
        return [(each, each) for each in range(first, first + count)]

    @property
    def has_run_out(self) -> bool:
        return fit_internals.has_run_out(self._iterator)

    def restored_epoch(self) -> int | None:
        return fit_internals.restored_epoch(
            self._model, self._iterator, jobs.current().script_world.broadcast
        )

    def end(self) -> None:
        fit_internals.end_epochs(self._iterator)

    def steps_in(self, call: Call) -> int:
        return 1 if self._is_sharded else min(self._per_call, (self.length or 2**62) - call.first)

    def calls(self) -> Iterator[Call]:
        """Return the next epoch's calls. If its length is unknown, they go on until a call has no batch."""
        own = (self._call(numbers[0], numbers[-1], batches) for *numbers, batches in self._iterator)
        if not self._is_sharded:
            return own
        batches = itertools.chain.from_iterable(itertools.takewhile(bool, map(self.skip, own)))
        if self._group > 1:
            groups = enumerate(self._in_turns(batches))
            return (Call(step, step, iter([each]), turns=len(each.batches)) for step, each in groups)
        items = enumerate(self._padded_to_longest_rank(batches))
        return (Call(step, step, iter([item])) for step, item in items)

    def _call(self, first: int, last: int, batches: Iterator[Any]) -> Call:
        is_new, self._latest = not (self._latest and self._latest() is batches), weakref.ref(batches)
        if is_new:  # Looking these up at every call would add a tenth to a small step.
            self._available = fit_internals.batches_in(self._iterator)
            self._spec = _as_traced(getattr(batches, "element_spec", None)) if self._traces_specs else None
        decoder = self.source.decoder
        has_own_rows = bool(decoder and decoder.decodes_own_rows) and not (is_new and self._per_call == 1)
        following, length = first + self._per_call, self._iterator.num_batches
        has_more = following < min(self._available or 0, length or 0)
        reads_on = not length or following < length
        steps = 1 if self._per_call == 1 else fit_internals.steps_per_call(self._model)
        return Call(
            first, last, batches, has_more, has_own_rows, self._spec, reads_on, steps, read=self._read
        )

    def skip(self, call: Call) -> list[Any]:
        """Read a call's batches, and return them. There are none at the end of the data."""
        with self.reading():
            batches = take(call.batches, call.steps)
            for batch in batches if call.read else ():
                call.read.add(batch)  # type: ignore[union-attr]
            return batches
        return []

    def leave_epoch(self, call: Call) -> bool:
        """Leave a call's batches unread. Return whether the epoch has ended with that."""
        if self._read:
            self._read.give_up()
        if has_ended := self.length is None or not isinstance(call.batches, tf.data.Iterator):
            self._iterator.data_adapter.on_epoch_end()
        return has_ended

    def end_epoch(self) -> None:
        if self._read:
            self._read.end_epoch()

    def _in_turns(self, batches: Iterator[Any]) -> Iterator[Turns]:
        while group := list(itertools.islice(batches, self._group)):
            yield Turns(group)

    @staticmethod
    def _padded_to_longest_rank(batches: Iterator[Any]) -> Iterator[Any]:
        """Yield batches until all ranks' data have ended. A rank that ends early repeats one as filler."""
        job, latest = jobs.current(), None
        for step in itertools.count():
            batch = next(batches, None)
            request = Request.NONE if batch is None else Request.MORE
            synced = job.synchronizer.sync("taking a batch", request=request, value=request)
            if Request.MORE not in synced.requests:
                return
            if step == 0 and not synced.same:
                latest = next(each for each in job.world.allgather(batch) if each is not None)
            latest = latest if batch is None else batch
            yield Filler(latest) if batch is None else batch


def _as_traced(spec: Any) -> Any:
    """Replace the spec of an absent input with None, which is what the step receives."""
    kinds = (tf.TensorSpec, tf.RaggedTensorSpec, tf.SparseTensorSpec)
    return tf.nest.map_structure(lambda each: each if isinstance(each, kinds) else None, spec)


_shuffles: Callable[[], Iterator[int]] = jobs.per_job(itertools.count)


def iterator_for(
    model: keras.Model, state: ModelState | None, kind: str, read: DataRead | None = None, **data: Any
) -> Any:
    """Return Keras's iterator, with what `Epochs` needs to know of the data. `read` records the batches."""
    iterator, given = _iterator_for(model, state, kind, **data), data["x"]
    is_pipeline, decoder = isinstance(given, tf.data.Dataset), getattr(iterator, "source", Source()).decoder
    iterator.runs_python = pipelines.runs_python(given) if is_pipeline else not are_arrays(given)
    # In each of these cases rank 0 does not see the same rows in every run, so a rerun cannot compare them.
    is_whole = state and not (
        state.options.is_sharded(kind)
        or (decoder and decoder.can_shard)
        or overrides(model, f"make_{kind}_function")
    )
    if read and is_whole and data.get("workers", 1) <= 1 and can_be_summarized(given):
        read.follow(given, goes_on=kind == "train" and fit_internals.goes_on_between_epochs(iterator))
        iterator.data_read = read
    return iterator


def _iterator_for(model: keras.Model, state: ModelState | None, kind: str, **data: Any) -> Any:
    """Ranks that share their batches shuffle arrays in the same order, even if the script sets no seed."""
    job = jobs.current()
    if state and job.workers:
        return _iterator_for_all_ranks(model, state, kind, data)
    if not (state and jobs.is_distributed()) or state.options.sharded:
        return fit_internals.epochs_of(model, **data)
    given, decoder, takes_turns = data["x"], None, state.options.is_sharded(kind)
    is_python, randomness = isinstance(given, keras.utils.PyDataset), _randomness(given)
    if takes_turns and is_python and (given.num_batches or 2**62) >= job.world.size:
        steps = data.get("steps_per_epoch")
        data |= {"x": OwnBatches(given, steps), "steps_per_epoch": steps and -(-steps // job.world.size)}
    elif isinstance(given, tf.data.Dataset) and not (takes_turns or state.options.balance or randomness):
        data["x"] = (decoder := ShardedDecoder(given)).dataset
    is_unseeded = compat.global_seed() is None and not isinstance(data["x"], tf.data.Dataset)
    with compat.seeded(job.common_seed + next(_shuffles())) if is_unseeded else nullcontext():
        iterator = fit_internals.epochs_of(model, **data)
    contents, length = _contents(given, data), fit_internals.batches_in(iterator)
    known = (*contents, length) if contents is not None and length and not randomness else None
    watch = InputWatch(job, decoder.explain_the_wait) if decoder else None
    iterator.source = Source(
        known,
        randomness,
        contents is None,
        decoder,
        watch=watch,
        is_shared=lambda: bool(decoder and decoder.decodes_own_rows),
    )
    return iterator


def _iterator_for_all_ranks(model: keras.Model, state: ModelState, kind: str, data: dict[str, Any]) -> Any:
    """Under `hvdtrain run`, rank 0 reads the data as plain Keras does."""
    job, options = state.job, state.options
    cuts_evenly = not (options.is_sharded(kind) or (options.balance and kind == "train"))
    # A subclass that makes its own step function may read the iterator itself.
    cuts_evenly &= not overrides(model, f"make_{kind}_function")
    feed = Feed(job, model, data["x"], cuts_evenly=cuts_evenly)
    iterator = fit_internals.epochs_fed_by(model, feed.dataset_of, **data)
    # Rows are seldom predicted twice, so the hosts do not cache them.
    are_cacheable = feed.rows_come_again and kind != "predict"
    watch = InputWatch(job, feed.explain_the_wait, rows_come_again=are_cacheable)
    iterator.source = Source(rows_come_again=are_cacheable, watch=watch, is_shared=feed.is_shared)
    return iterator


def _contents(given: Any, data: dict[str, Any]) -> tuple[int, ...] | None:
    if isinstance(given, tf.data.Dataset):
        is_opaque = pipelines.may_be_random(given) or pipelines.runs_python(given)
        return None if is_opaque else fingerprint(pipelines.order_of(given)[1], _COMPARED)
    parts = tf.nest.flatten([given, data.get("y"), data.get("sample_weight")])
    arrays = [np.asarray(each) if hasattr(each, "to_numpy") else each for each in parts if each is not None]
    is_plain = all(tf.is_tensor(a) or (isinstance(a, np.ndarray) and a.dtype != object) for a in arrays)
    return fingerprint(arrays, _COMPARED) if is_plain else None


def _randomness(data: Any) -> str:
    """Return why the ranks may draw different batches from the same data, or "" if they cannot.

    For a pipeline, a second line has a fingerprint of its tensors, which differs if the data do.
    """
    unseeded = "it is shuffled with no seed"
    if isinstance(data, classes("utils.Sequence")):
        if getattr(data, "workers", 1) > 1:
            return "the PyDataset's workers draw in any order"
        return unseeded if compat.global_seed() is None else ""
    if not isinstance(data, tf.data.Dataset) or pipelines.is_sharded(data):
        return ""
    seeds, tensors = pipelines.order_of(data)
    if (0, 0) not in seeds and not pipelines.is_unordered(data):
        return ""
    cause = unseeded if (0, 0) in seeds else "it reads in whichever order is fastest"
    return f"{cause}\n{fingerprint(tensors)}"


def take(batches: Iterator[Any], most: int) -> list[Any]:
    """Return up to `most` batches, or raise StopIteration if there is none."""
    with pipelines.starting_batch_threads() if isinstance(batches, tf.data.Iterator) else nullcontext():
        return [next(batches), *itertools.islice(batches, most - 1)]
