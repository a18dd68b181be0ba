"""One pass of a model over its data: an epoch, an evaluation or a prediction.

For each call of the step, the pass reads the batches, has the ranks agree on them, and cuts out this rank's
rows.
"""

import time
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple, Self

import keras
import tensorflow as tf

from hvdtrain.data.allocator import reuse_freed_memory
from hvdtrain.job.sync import Request
from hvdtrain.job.tally import tally
from hvdtrain.keras_client import uploads
from hvdtrain.keras_client.agreement import READ_MORE_OFTEN, Agreement, mismatch
from hvdtrain.keras_client.batches import (
    Filler,
    Held,
    Turns,
    as_tensors,
    fingerprint,
    first_batch,
    row_shapes,
    tensors_in,
)
from hvdtrain.keras_client.epochs import Call, Source, take
from hvdtrain.keras_client.state import ModelState
from hvdtrain.keras_client.steps import Prepared, StepFunction, functions_of, overrides, step_function
from hvdtrain.patches import fit_internals
from hvdtrain.patches.keras_classes import classes
from hvdtrain.sharing import Results, Shard
from hvdtrain.sharing.batches import Supply, rows_in
from hvdtrain.sharing.delivery import is_worth_sending_ahead

#: Under `partial` and `local` the ranks may be at different steps, so they sync only at this interval.
_STEPS_PER_SYNC = 10


class Stepped(NamedTuple):
    """What one call of the step has done."""

    #: The logs, or the predictions.
    result: Any
    #: The examples that all ranks had, and how long this rank waited for its data.
    examples: int = 0
    input_seconds: float = 0.0
    #: The requests of all ranks, or None if they have not synchronized, and rank 0's training time.
    requests: Request | None = None
    chief_seconds: float = 0.0


class Pass:
    """Every rank enters this context, and makes the same calls. With one rank it only counts examples."""

    def __init__(
        self, model: keras.Model, state: ModelState, kind: str, source: Source, *, is_read: bool
    ) -> None:
        """`is_read` says whether anything looks at each batch's result."""
        self._job = job = state.job
        self._model, self._state, self._kind, self._source = model, state, kind, source
        self._agreement = Agreement(job, kind, source)
        self._is_async, self._is_sharded = state.options.is_async(kind), state.options.is_sharded(kind)
        #: `_has_equal_data` says whether the ranks' data are known to be equal.
        self._is_read, self._has_equal_data = is_read, False
        self._next_batch = uploads.NextBatch()
        self._is_worth_reading_ahead: bool | None = None
        self._calls, self._takes_single_batches = 0, fit_internals.steps_per_call(model) == 1

    def __enter__(self) -> Self:
        source, request = self._source, Request.MORE if self._is_read else Request.NONE
        synced = self._job.synchronizer.sync(
            f"the first {self._kind} batch", request=request, value=source.contents
        )
        self._is_read, self._has_equal_data = (
            bool(synced.requests),
            synced.same and source.contents is not None,
        )
        if source.watch:
            source.watch.begin_pass()
        if self._job.workers and source.rows_come_again:
            self._job.workers.rows.open_stores(self._job.everywhere)
        return self

    def __exit__(self, kind: Any, *error: object) -> None:
        if kind is None:
            self._agreement.end()
            if function := functions_of(self._state).get(self._kind):
                function.flush()

    def step(self, call: Call, request: Request = Request.NONE, clock: float = 0.0) -> Stepped:
        """Run one call of the step, or raise StopIteration at the end of the data.

        This rank's `request` and rank 0's `clock` are passed on to all ranks.
        """
        model, mark, sent = self._model, tally().mark(), self._bytes_sent()
        began = mark.clock
        function, outer = step_function(model, self._state, self._kind)
        if function is None and (self._job.world.size > 1 or not self._state.options.run):
            is_list = self._kind == "predict" and not fit_internals.reads_in_its_graph(model)
            return Stepped(outer(take(call.batches, call.steps) if is_list else call.batches))
        uploaded = self._next_batch.take(call.batches)
        items = [uploaded.whole] if uploaded else take(call.batches, call.steps)
        waited = time.perf_counter() - began
        for item in items if call.read else ():
            call.read.add(Held(uploaded) if uploaded and item is None else item)  # type: ignore[union-attr]
        if self._job.workers and not self._calls:  # Keras reads a PyDataset as a generator's data set.
            reuse_freed_memory()
        if function is None:
            return Stepped(outer(iter(items)), sum(map(rows_in, items)), waited)
        if call.reads_on and self._reads_ahead(function, call, items[0]):
            if workers := self._job.workers:
                # The thread that reads ahead needs the errands, which only the main thread can start.
                workers.errands  # noqa: B018
                workers.announced.clear()
            self._next_batch.request(call.batches, partial(self._cut_ahead, function))
        prepared = self.prepare(function, items, call, request, clock, uploaded)
        with nullcontext() if self._is_async else self._agreement.stepping():
            result = outer(prepared if self._kind == "predict" else iter(prepared))
        function.count(mark, waited, is_input_shared=self._source.is_shared())
        if self._source.watch and self._kind == "train" and self._calls > 1:
            self._source.watch.count(time.perf_counter() - began, waited, self._bytes_sent() - sent)
        return Stepped(result, sum(each.rows for each in prepared), waited, *self._agreement.take_results())

    def step_on(self, function: StepFunction, items: list[Any]) -> Any:
        """Call the step outside any loop of ours, as `train_on_batch` does."""
        mark = tally().mark()
        result = function.run(self.prepare(function, items, Call(0, 0, iter(()))))
        function.count(mark)
        return result

    def prepare(
        self,
        function: StepFunction,
        items: list[Any],
        call: Call,
        request: Request = Request.NONE,
        clock: float = 0.0,
        uploaded: Shard | None = None,
    ) -> list[Prepared]:
        """Agree on the batches of one call, and make sure that the step has a program for each."""
        began, self._calls = time.perf_counter(), self._calls + 1
        if self._job.workers:
            self._agreement.sync(None, request, clock)
            shards, is_synced = [uploaded] if uploaded else [self._supplied(function, x) for x in items], True
        elif isinstance(items[0], Turns):
            shards, is_synced = self._shard_turns(function, items[0], request, clock)
        elif self._is_sharded:
            shards, is_synced = [self._shard_own(function, each, request, clock) for each in items], True
        else:
            shards, is_synced = self._shard(function, items, call, request, clock, uploaded)
        if self._kind == "train":
            self._state.meter.wait_seconds += time.perf_counter() - began
        if is_synced:
            shards = [function.get_ready(each, call.spec) for each in shards]
        if self._source.decoder and not (
            function.is_eager or self._agreement.differs or self._agreement.augments
        ):
            self._source.decoder.decode_own_rows()
        if self._job.devices.gpu is not None:
            shards = [each if each is uploaded else uploads.upload(each) for each in shards]
        return [Prepared(each, self._results(function, call.has_more), call.spec) for each in shards]

    def _results(self, function: StepFunction, has_more: bool) -> Results:
        """Choose the form of the step's results. Those that nothing reads are combined only at the end."""
        if self._kind == "train":
            return Results.ESTIMATES if self._is_async else Results.WHOLE
        if self._is_read:
            return Results.WHOLE
        if self._kind == "predict":
            return Results.OWN_ROWS if self._takes_single_batches else Results.WHOLE
        return Results.ESTIMATES if has_more or function.logs_only_metrics else Results.WHOLE

    def _supplied(self, function: StepFunction, item: Any) -> Shard:
        """Under `hvdtrain run`: return rank 0's shard of an item, which says how the workers get theirs."""
        supply = Supply(self._source.rows_come_again)
        if isinstance(item, Held):
            return item.shard
        if not isinstance(item, Turns):
            return function.cut(as_tensors(item))._replace(supply=supply)
        shard = self._joined(function, batches := list(map(as_tensors, item.batches)), are_equal=True)
        return shard._replace(supply=supply._replace(batches=batches) if shard.whole is None else supply)

    def _cut_ahead(self, function: StepFunction, item: Any) -> Shard:
        """Prepare the next batch. Another thread calls this while the current step runs."""
        shard = function.send_ahead(self._supplied(function, item))
        return shard if self._job.devices.gpu is None else uploads.upload(shard)

    def _joined(self, function: StepFunction, batches: list[Any], *, are_equal: bool) -> Shard:
        """Join the ranks' batches into one. `are_equal` says that every rank has read the same batches."""
        world, described = self._job.world, [(rows_in(each), row_shapes(each)) for each in batches]
        described += [(0, None)] * (world.size - len(batches))
        own = batches[min(world.rank, len(batches) - 1)]
        return function.join(own, described, batches if are_equal else None)

    def _shard(
        self,
        function: StepFunction,
        items: list[Any],
        call: Call,
        request: Request,
        clock: float,
        uploaded: Shard | None,
    ) -> tuple[list[Shard], bool]:
        """Return the shards, and whether the ranks have waited for each other."""
        batches, results = list(map(as_tensors, items)), self._results(function, call.has_more)
        shards = [uploaded] if uploaded else list(map(function.cut, batches))
        is_ready = all(function.is_ready(each, results) for each in shards)
        is_synced = not (
            is_ready and self._sync_overlapped(batches, request, clock, has_own_rows=call.has_own_rows)
        )
        if is_synced and call.has_own_rows:
            if not self._agreement.sync(_shapes(batches), request, clock):
                raise mismatch(READ_MORE_OFTEN)
        elif is_synced and (agreed := self._agreement.agree_on(batches, request, clock)) is not batches:
            return list(map(function.cut, agreed)), True
        if call.has_own_rows or self._agreement.augments:
            shards = [function.only_own_rows(each, is_augmented=self._agreement.augments) for each in shards]
        return shards, is_synced

    def _sync_overlapped(
        self, batches: list[Any], request: Request, clock: float, *, has_own_rows: bool = False
    ) -> bool:
        """If the batches are expected to be equal, compare them without waiting, and return True.

        If a rank has decoded only its own rows, the others are filler, so only the shapes are compared.
        """
        if self._calls == 1 or self._agreement.differs:
            return False
        if self._is_async and not self._source.randomness and self._calls % _STEPS_PER_SYNC != 1:
            return True
        if not (self._has_equal_data or has_own_rows):
            return False
        marks = () if has_own_rows else fingerprint(batches)
        if self._kind == "train" or self._is_read:
            self._agreement.begin(_shapes(batches), marks, request, clock)
        else:
            self._agreement.postpone((_shapes(batches), marks))
        return True

    def _shard_turns(
        self, function: StepFunction, turns: Turns, request: Request, clock: float
    ) -> tuple[list[Shard], bool]:
        """Under `scale_up`: like `_shard`, for a step in which every rank has read all ranks' batches."""
        batches, join = list(map(as_tensors, turns.batches)), partial(self._joined, function)
        if self._has_equal_data or (self._is_async and not self._agreement.augments):
            shard = join(batches, are_equal=True)
            if function.is_ready(shard, self._results(function, True)) and self._sync_overlapped(
                batches, request, clock
            ):
                return [shard], False
        batches = self._agreement.agree_on(batches, request, clock)
        return [join(batches, are_equal=not self._agreement.augments)], True

    def _shard_own(self, function: StepFunction, item: Any, request: Request, clock: float) -> Shard:
        """Under `sharded`: each rank has read its own batch, and must learn the sizes of the others'."""
        batch, world = as_tensors(first_batch(item)), self._job.world
        own = (0, None) if isinstance(item, Filler) else (rows_in(batch), row_shapes(batch))
        is_same = self._agreement.sync(own, request, clock)
        return function.join(batch, [own] * world.size if is_same else world.allgather(own))

    def _reads_ahead(self, function: StepFunction, call: Call, batch: Any) -> bool:
        """Whether the next batch should be on its way to the GPU, or to the workers, during this step."""
        is_plain = not (self._is_sharded or function.is_eager) and self._takes_single_batches
        if not (is_plain and self._calls > 0 and isinstance(call.batches, tf.data.Iterator)):
            return False
        if self._is_worth_reading_ahead is None:
            workers = self._job.workers
            is_on_another_host = bool(
                workers and workers.rows.spans_hosts and is_worth_sending_ahead(workers, batch)
            )
            self._is_worth_reading_ahead = is_on_another_host or self._job.devices.gpu is not None
        return self._is_worth_reading_ahead

    def _bytes_sent(self) -> int:
        return self._job.workers.rows.bytes_sent if self._job.workers else 0


def _shapes(batches: list[Any]) -> tuple:
    return tuple(tuple(each.shape) for each in tensors_in(batches))


def is_read_by(callbacks: Sequence[Any], kind: str) -> bool:
    """Whether any of these callbacks looks at each batch of an evaluation or a prediction."""
    return any(_reads_batches(each, kind) for each in callbacks)


def _reads_batches(callback: Any, kind: str) -> bool:
    saves_by_epoch = type(callback) in classes("callbacks.ModelCheckpoint") and callback.save_freq == "epoch"
    if saves_by_epoch or isinstance(callback, classes("callbacks.ProgbarLogger")):
        return False
    hooks = [f"on_{kind}_batch_{end}" for end in ("begin", "end")]
    return any(overrides(callback, hook, "callbacks.Callback") for hook in hooks)
