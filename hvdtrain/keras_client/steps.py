"""Keras's training and test steps, each run on this rank's share of a batch."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import keras
import tensorflow as tf

from hvdtrain.errors import InputError
from hvdtrain.horovod_api import session as sessions
from hvdtrain.horovod_api.lockstep import Request, after
from hvdtrain.keras_client import reductions, slices
from hvdtrain.keras_client.epochs import take
from hvdtrain.keras_client.state import ModelState
from hvdtrain.parallel import share as shares
from hvdtrain.parallel.replica import checksum
from hvdtrain.parallel.tensorflow import compat
from hvdtrain.trainer import tuning
from hvdtrain.trainer.settings import keyword

#: Under partial exchange, a meeting would wait behind the parts in flight. So few steps have one.
_STEPS_PER_MEETING = 20


def shared_function(model: keras.Model, state: ModelState, kind: str) -> "SharedStepFunction":
    """It is kept on Keras's own function, and so is made anew whenever that is, as after `compile`."""
    if getattr(model, f"{kind}_function") is None:
        getattr(keras.Model, f"make_{kind}_function")(model)
    kept = vars(getattr(model, f"{kind}_function"))
    if "shared" not in kept:
        kept["shared"] = SharedStepFunction(model, state, kind)
    return kept["shared"]


class SharedStepFunction:
    """Does what a model's `train_function` or `test_function` does. `kind` is train or test."""

    def __init__(self, model: keras.Model, state: ModelState, kind: str) -> None:
        self._model, self._state, self._kind = model, state, kind
        self._step = getattr(model, f"{kind}_step")
        self._is_stock = not any(overrides(model, name) for name in (f"{kind}_step", "compute_metrics"))
        self._trains, self._traced = kind == "train", False
        self._synchronous = not (self._trains and state.options.async_strategy)
        self._function = self._keras_function()
        #: How long the latest call waited for its data.
        self.input_seconds = 0.0

    def __call__(self, iterator: Iterator[Any]) -> Any:
        model, state, world = self._model, self._state, sessions.current().world
        began, state.asked, known = time.perf_counter(), Request.NONE, 0
        preparing = state.unchecked or not self._traced or (self._trains and state.undecided)
        # Several steps in one call run inside one graph, which reads the data itself.
        if model.steps_per_execution == 1 or preparing:
            batches = take(iterator, model.steps_per_execution)
            iterator = iter(batches)
        self.input_seconds = time.perf_counter() - began
        with world.long_phase("the first step") if preparing else nullcontext():
            if preparing:
                self.prepare(batches[0])
                known = len(model.weights)
            logs = self._function(iterator)
            if preparing and len(model.weights) != known:  # The step has created some, each rank its own.
                state.equalize(model)
        self._traced = True
        return logs

    def prepare(self, batch: Any) -> None:
        model, state = self._model, self._state
        if not sessions.is_distributed():
            return
        reductions.hook_metrics()
        if self._is_stock:
            build(model, batch)
        if state.unchecked:
            state.equalize(model)
        if self._trains and state.options.balance and not state.slices:
            self._choose_slices(slices.as_tensors(batch))
        if self._trains and state.undecided:
            self._choose_format(batch)

    def _keras_function(self) -> Callable[[Iterator[Any]], Any]:
        model, kind = self._model, self._kind
        if not overrides(model, f"make_{kind}_function"):
            return compat.step_function(model, self.on_share)
        # The model's own method can be given a step in no other way.
        with (
            compat.replaced(model, f"{kind}_function", None),
            compat.replaced(model, f"{kind}_step", self.on_share),
        ):
            getattr(model, f"make_{kind}_function")()
            return getattr(model, f"{kind}_function")

    def _choose_slices(self, batch: Any) -> None:
        world, total = sessions.current().world, int(slices.rows_in(batch))
        with world.raise_together():
            if type(self._model).call is keras.Model.call:
                raise InputError("balance times the model's call method, and this model has none")
        build(self._model, batch)

        def inputs(rows: int) -> Any:
            first = [0] * world.rank + [rows, total - rows]
            return keras.utils.unpack_x_y_sample_weight(slices.own_slice(batch, first)[0])[0]

        self._state.slices = tuning.choose_slices(world, self._state.earlier, self._model, inputs, total)

    def _choose_format(self, batch: Any) -> None:
        """Time the step with its gradients thrown away."""
        model, state, trial = self._model, self._state, self._keras_function()
        changed, sink = [*model.non_trainable_variables, state.examples], tf.Variable(True)
        for exchange in state.undecided:
            exchange.sink = sink
        size = sum(math.prod(weight.shape) for weight in model.trainable_weights)
        engine = sessions.current().replica.engine
        wire = tuning.choose_wire(engine, lambda: trial(iter([batch])), size, changed, keyword, low_bits=True)
        for exchange in state.undecided:
            exchange.sink = None
        model.reset_metrics()
        state.decide(wire)

    @tf.autograph.experimental.do_not_convert
    def on_share(self, batch: Any) -> Any:
        state, batch = self._state, slices.as_tensors(batch)
        total, sharded = slices.rows_in(batch), state.options.sharded
        if not sessions.is_distributed():
            self._count(total)
            return self._step(batch)
        given = [total] if sharded else [total, *slices.fingerprinted(batch)]
        counts = sessions.current().lockstep.in_order(self._meet, given, tf.TensorSpec([2], tf.int32))
        with after(counts):  # All of the step's collectives depend on its data, and so wait for the meeting.
            if sharded:
                rows, total, batch = counts[0], counts[1], tf.nest.map_structure(_copied, batch)
            else:
                batch, rows = slices.own_slice(batch, state.slices if self._trains else None)
            weight = tf.cast(rows / total, tf.float32) if tf.is_tensor(total) else rows / total
            share = shares.Share(state.weight, weight, self._synchronous, self._synchronous and not sharded)
        self._count(total)
        with shares.using(share):
            logs = self._step(batch)
        return logs if self._is_stock or not self._synchronous else _mean_logs(logs, weight)

    def _count(self, examples: Any) -> None:
        if self._trains:
            self._state.examples.assign_add(tf.cast(examples, tf.float64))

    def _meet(self, rows: tf.Tensor, *fingerprint: tf.Tensor) -> tf.Tensor:
        """Return how many rows of this rank's batch count, and how many of all ranks' together."""
        state, session, began = self._state, sessions.current(), time.perf_counter()
        own = total = 0 if state.exhausted else int(rows)
        state.steps += 1
        if self._synchronous or state.options.sharded or state.steps % _STEPS_PER_MEETING == 1:
            request = state.asking | (Request.INTERRUPT if session.world.interrupted else Request.NONE)
            value = None if state.options.sharded else (own, list(map(checksum, fingerprint)))
            meeting = session.lockstep.meet(
                f"a {self._kind} step", request=request, value=value, clock=state.clock
            )
            if not meeting.same:
                raise slices.batch_mismatch_error()
            state.asked, state.heard_clock = state.asked | meeting.requests, meeting.clock
        if state.options.sharded:
            total = sum(session.world.allgather(own))
        state.meter.wait_seconds += (time.perf_counter() - began) * self._trains
        return tf.constant([own, total])


def build(model: keras.Model, batch: Any) -> None:
    """Create the weights now, so that the ranks can take rank 0's before the first step."""
    if not model.built:
        own, _ = slices.own_slice(slices.as_tensors(batch))
        model(keras.utils.unpack_x_y_sample_weight(own)[0])


def overrides(model: keras.Model, method: str) -> bool:
    return getattr(getattr(model, method), "__func__", None) is not getattr(keras.Model, method)


def _copied(part: Any) -> Any:
    return None if part is None else tf.identity(part)


def _mean_logs(logs: Any, weight: Any) -> Any:
    """A script's own step may return numbers of its own beside its metrics' results."""
    flat = tf.nest.flatten(logs)
    places = [
        i
        for i, each in enumerate(flat)
        if tf.is_tensor(each) and each.shape.rank == 0 and each.dtype.is_floating
    ]
    if places:
        total, *sums = reductions.summed([tf.constant(1.0), *(flat[i] for i in places)], weight)
        for index, each in zip(places, sums, strict=True):
            flat[index] = tf.cast(each / total, flat[index].dtype)
    return tf.nest.pack_sequence_as(logs, flat)
