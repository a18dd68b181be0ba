"""One rank's part in data-parallel training: it takes a step, saves and restores state, and checks itself."""

import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from hvdtrain.checkpoint import State
from hvdtrain.cluster.world import World, agreed, name_ranks
from hvdtrain.errors import Diverged, HvdtrainError
from hvdtrain.exchange.formats import FP32, WireFormat
from hvdtrain.parallel.strategies import STRATEGIES, Strategy
from hvdtrain.parallel.strategies.base import StrategyId
from hvdtrain.parallel.tensorflow import xla
from hvdtrain.parallel.tensorflow.base_engine import Engine
from hvdtrain.patches.compat import layers_of, unwrapped, variable_id
from hvdtrain.patches.keras_classes import classes

Arrays = Mapping[str, np.ndarray]
#: Keras or TensorFlow variables, by their names in a checkpoint.
Variables = Mapping[str, Any]


class Sums(NamedTuple):
    """The sums over the ranks of an update's values, and of the controls (see `Replica.step`)."""

    values: list[tf.Tensor]
    controls: dict[str, tf.Tensor]
    #: False if the values must not be applied, because some rank's were not finite.
    usable: tf.Tensor


class Update(NamedTuple):
    """One rank's contribution to a step: the values to send, and a function that applies their sums."""

    #: The value to send for each weight: its gradient, or the direction in which this rank would move it.
    values: Sequence[Any]
    apply: Callable[[Sums], Any]
    #: `commit` runs if this rank's forward and backward pass is kept, and `undo` if it is discarded.
    commit: Callable[[], None] | None = None
    undo: Callable[[], None] | None = None
    #: All the variables that `commit` and `undo` assign to.
    changed: Sequence[tf.Variable] = ()


class Outcome(NamedTuple):
    #: What `Update.apply` returned.
    result: Any
    #: The summed controls, and whether the gradients were finite. Both are the same on all ranks, and
    #: describe the step `Strategy.lag` steps ago.
    controls: dict[str, tf.Tensor]
    finite: tf.Tensor


class Replica:
    """One rank's copy of the training state. Every method is collective.

    `guard` is a context manager that is put around any collective which a user's code might reach on only
    some ranks. It turns the resulting hang into an error.
    """

    def __init__(
        self,
        world: World,
        open_engine: Callable[[], Engine],
        guard: Callable[[str], AbstractContextManager] = nullcontext,
    ) -> None:
        self.world, self.guard, self._open_engine = world, guard, open_engine
        self._strategies: dict[tuple[tuple[str, ...], WireFormat, str], Strategy] = {}
        self._created: Counter[tuple] = Counter()
        #: Strategies that `send_zeros` created before this rank had used them itself. `strategy` takes one
        #: over when it is first called with the matching weights.
        self._unclaimed: dict[StrategyId, Strategy] = {}

    @cached_property
    def engine(self) -> Engine:
        """Opened on first use, because that starts TensorFlow, and scripts set up their GPUs after `init`."""
        with tf.init_scope():
            return self._open_engine()

    @property
    def has_opened_its_engine(self) -> bool:
        return "engine" in vars(self)

    def strategy(
        self,
        weights: Sequence[Any],
        wire: WireFormat,
        name: str = "allreduce",
        controls: int = 0,
        units: str = "",
        **options: Any,
    ) -> Strategy:
        """Return the strategy for these weights, which are in the order in which backprop reaches them.

        The strategy is cached. A script makes a new tape at every step, and Keras may trace a step again on
        one rank only. Both must find the buffers and residuals that the other ranks are using. Values in
        different `units`, such as gradients and Adam's directions, get separate strategies.
        """
        if self.world.size == 1:
            wire, name, options = FP32, "allreduce", {}
        key = (tuple(map(variable_id, weights)), wire, f"{name} {options} {units}")
        known = self._strategies.get(key)
        # A strategy with residuals is never replaced, even if it has no room for all the controls.
        if known is None or (known.controls < controls and not wire.feedback):
            kind = (tuple(tuple(weight.shape) for weight in weights), wire)
            self._created[kind] += 1
            identity = (*kind, self._created[kind])
            with tf.init_scope():
                strategy = self._unclaimed.pop(identity, None) or STRATEGIES[name](
                    self.engine, weights, wire, controls, **options
                )
            strategy.identity, strategy.controls, self._strategies[key] = identity, controls, strategy
            for first in weights[:1]:
                weakref.finalize(unwrapped(first), self._strategies.pop, key, None)
        self._strategies[key] = self._strategies.pop(key)  # Move the most recently used one to the end.
        return self._strategies[key]

    def strategies_of(self, weights: Iterable[Any]) -> list[Strategy]:
        ids = set(map(variable_id, weights))
        return [each for (keys, *_), each in self._strategies.copy().items() if not ids.isdisjoint(keys)]

    def reset_strategies(self, weights: Iterable[Any]) -> None:
        """Drop what the weights' strategies have not sent or applied yet, and any asynchronous strategy."""
        for strategy in self.strategies_of(weights):
            if residuals := strategy.residuals():
                strategy.load_residuals(list(map(np.zeros_like, residuals)))
            if not strategy.synchronous:
                del self._strategies[next(k for k, each in self._strategies.items() if each is strategy)]

    def send_zeros(self, identity: StrategyId) -> None:
        """Contribute zeros to the other ranks' step, as a rank in `hvd.join()` does.

        The strategy must be synchronous, and have no controls.
        """
        shapes, wire, _ = identity
        known = {each.identity: each for each in self._strategies.copy().values()} | self._unclaimed
        if (strategy := known.get(identity)) is None:
            with tf.init_scope():
                strategy = STRATEGIES["allreduce"](self.engine, list(map(tf.TensorSpec, shapes)), wire, 0)
            self._unclaimed[identity] = strategy
        self.step(strategy, Update(list(map(tf.zeros, shapes)), lambda sums: None))

    @tf.autograph.experimental.do_not_convert
    def step(
        self,
        strategy: Strategy,
        update: Update,
        controls: Mapping[str, Any] | None = None,
        uncompressed: bool = False,
    ) -> Outcome:
        """Exchange the update's values and apply the sums, eagerly or in a graph.

        `controls` are scalars or vectors, such as the loss and a stop flag, that are summed in fp32 in the
        same exchange. With `uncompressed`, which must be the same on every rank, everything is sent in fp32.
        """
        controls = controls or {}
        rows = zip(update.values, strategy.shapes, strategy.sizes, strict=True)
        flat = [_flatten(value, shape, size) for value, shape, size in rows]
        own = _packed(list(controls.values()), strategy.controls)
        delivery = strategy.exchange([*flat, own], uncompressed)

        shapes = [*strategy.shapes, own.shape]
        *values, totals = (tf.reshape(each, shape) for each, shape in zip(delivery.sums, shapes, strict=True))
        named = dict(zip(controls, _unpacked(totals, list(controls.values())), strict=False))
        result = update.apply(Sums(values, named, delivery.usable))
        if update.commit:
            xla.only_if(delivery.kept, update.commit, update.changed)
        if update.undo:
            xla.only_if(~delivery.kept, update.undo, update.changed)
        delivery.afterwards()
        return Outcome(result, named, delivery.finite)

    def state(
        self,
        variables: Variables,
        residuals: Variables,
        per_rank: Collection[str],
        private: Collection[str] = (),
    ) -> State:
        """Capture the variables, the residuals of the weights in `residuals`, and the strategies' own state.

        `per_rank` and `private` name the variables that belong in those parts of a `State`.
        """
        state = State()
        for name, variable in variables.items():
            own = state.private if name in private else state.per_rank
            part = own if name in private or name in per_rank else state.replicated
            # This needs no copy, as TensorFlow makes one if it changes a variable whose value is in use.
            part[name] = np.asarray(unwrapped(variable).read_value())
        names = {variable_id(weight): name for name, weight in residuals.items()}
        for prefix, strategy in self._prefixed():
            state.private.update({prefix + name: array.copy() for name, array in strategy.state().items()})
        for (keys, *_), strategy in self._strategies.copy().items():
            for key, shape, residual in zip(keys, strategy.shapes, strategy.residuals(), strict=False):
                if key in names:
                    name, shaped = names[key], residual.reshape(shape)
                    state.per_rank[name] = state.per_rank[name] + shaped if name in state.per_rank else shaped
        return state

    def load_state(self, arrays: Arrays, variables: Variables, residuals: Variables) -> None:
        """Load what `state` captured, even with another number of ranks, engine or wire format.

        A residual that is missing from `arrays` becomes zero.
        """
        for name, variable in variables.items():
            variable.assign(arrays[name])
        saved = {variable_id(weight): arrays.get(name, 0.0) for name, weight in residuals.items()}
        for (keys, *_), strategy in reversed(self._strategies.copy().items()):
            if current := strategy.residuals():
                for key, residual in zip(keys, current, strict=True):
                    if key in saved:
                        # If several strategies share a weight, the one used last takes all of its residual.
                        residual[:], saved[key] = np.ravel(saved[key]), 0.0
                strategy.load_residuals(current)
        for prefix, strategy in self._prefixed():
            strategy.load_state(
                {k.removeprefix(prefix): v for k, v in arrays.items() if k.startswith(prefix)}
            )

    def _prefixed(self) -> list[tuple[str, Strategy]]:
        """Pair each strategy with a prefix for the names of its saved state.

        The prefix is empty, except for asynchronous strategies after the first, as a script's second
        optimizer has.
        """
        asynchronous = [each for each in self._strategies.copy().values() if not each.synchronous]
        return [
            (f"strategy-{asynchronous.index(each)}/" if each in asynchronous[1:] else "", each)
            for each in self._strategies.copy().values()
        ]

    def layout(self, wire: WireFormat, **more: Any) -> dict[str, Any]:
        """Describe the setup that a rank's own state is valid for.

        Once the engine is open, this is not collective.
        """
        hosts = [self.world.hosts.index(host) for host in self.world.hosts]
        return {"ranks": len(hosts), "engine": self.engine.name, "wire": wire.name, "hosts": hosts, **more}

    def differing(self, variables: Sequence[Any]) -> list[Any]:
        return [each for each, ranks in zip(variables, self.differing_ranks(variables), strict=True) if ranks]

    def copy_from_chief(self, variables: Sequence[Any]) -> None:
        """Give every rank the values of rank 0.

        Only variables that differ are sent, because equal seeds nearly always give equal weights.
        """
        with self.world.long_phase("copying rank 0's weights"):
            for variable in self.differing(variables):
                variable.assign(self.world.broadcast(variable.numpy() if self.world.is_chief else None))

    def mean(self, arrays: Arrays) -> Arrays:
        """Average arrays over the ranks, in one exchange."""
        if self.world.size == 1 or not arrays:
            return arrays
        dtype = np.float64 if any(array.dtype == np.float64 for array in arrays.values()) else np.float32
        flat = np.concatenate([array.ravel() for array in arrays.values()], dtype=dtype)
        means = np.asarray(self.engine.allreduce(flat)) / dtype(self.world.size)
        pieces = np.split(means, np.cumsum([array.size for array in arrays.values()])[:-1])
        rows = zip(arrays.items(), pieces, strict=True)
        return {name: piece.reshape(own.shape).astype(own.dtype, copy=False) for (name, own), piece in rows}

    def differing_ranks(self, variables: Iterable[Any]) -> list[list[int]]:
        """For each variable, the ranks on which it differs from rank 0's."""
        if self.world.size == 1:
            return [[] for _ in variables]
        columns = zip(*self.world.gather(list(map(checksum, variables))), strict=True)
        return self.world.broadcast(
            [[rank for rank, digest in enumerate(column) if digest != column[0]] for column in columns]
        )

    def check_finite(self, variables: Sequence[Any], when: str, may_be_infinite: Sequence[Any] = ()) -> None:
        """Raise on every rank if a variable is not finite on any rank.

        The variables in `may_be_infinite` are checked only for NaN.
        """
        tests = [(each, tf.math.is_finite) for each in variables]
        tests += [(each, lambda values: ~tf.math.is_nan(values)) for each in may_be_infinite]
        floats = ((each, test) for each, test in tests if tf.as_dtype(each.dtype).is_floating)
        bad = next((each for each, test in floats if not tf.reduce_all(test(unwrapped(each)))), None)
        own = None if bad is None else getattr(bad, "path", None) or bad.name
        if name := next(filter(None, self.world.allgather(own)), None):
            raise agreed(
                Diverged(
                    f"training has diverged {when}: {name} is not finite. Nothing of it was saved. Fix the "
                    "data or lower the learning rate, and a rerun goes on from the last good checkpoint"
                )
            )

    def check(self, variables: Sequence[Any], message: str, values: Sequence[Any] | None = None) -> None:
        """Raise on every rank unless the variables, or the `values` read from them, are the same on all.

        `message` may use the `count` of those that differ, and the first one's `name` and `ranks`.
        """
        rows = zip(variables, self.differing_ranks(values or variables), strict=True)
        if drifted := [(variable, ranks) for variable, ranks in rows if ranks]:
            first, ranks = drifted[0]
            name = self.world.broadcast(getattr(first, "path", None) or first.name)
            where = name_ranks(ranks, self.world.hosts)
            with self.world.raise_together():
                raise HvdtrainError(message.format(count=len(drifted), name=name, ranks=where))


def frozen_weights(model: keras.Layer) -> set[int]:
    """The ids of the weights in layers that are not trainable."""
    return {id(w) for layer in layers_of(model) if not layer.trainable for w in layer.non_trainable_weights}


def refresh_copies(model: keras.Layer) -> None:
    """Refresh the layers that keep copies of their weights. Call this after assigning weights.

    `Normalization` computes with such copies, and would otherwise go on using the old values.
    """
    for layer in layers_of(model):
        if isinstance(layer, classes("layers.Normalization")):
            layer.finalize_state()


def checksum(value: Any) -> int:
    """Return a checksum of the bits of a variable or a tensor."""
    tensor = tf.convert_to_tensor(unwrapped(value))
    if tensor.dtype == tf.string:
        return zlib.crc32(tf.io.serialize_tensor(tensor).numpy())
    return zlib.crc32(np.asarray(tensor).reshape(-1).view(np.uint8).data)


def _packed(controls: list[Any], room: int) -> tf.Tensor:
    flat = [tf.reshape(tf.cast(each, tf.float32), [-1]) for each in controls]
    return tf.concat([*flat, tf.zeros(room - sum(each.shape[0] for each in flat))], 0)


def _unpacked(totals: tf.Tensor, controls: list[Any]) -> list[tf.Tensor]:
    shapes = [tf.TensorShape(getattr(each, "shape", ())) for each in controls]
    parts = tf.split(totals, [*(each.num_elements() for each in shapes), -1]) if controls else []
    return [tf.reshape(part, shape) for part, shape in zip(parts, shapes, strict=False)]


def _flatten(value: Any, shape: tuple[int, ...], size: int) -> tf.Tensor:
    tensor = tf.convert_to_tensor(value, dtype_hint=tf.float32)
    tensor.shape.assert_is_compatible_with(shape)
    return tf.reshape(tf.cast(tensor, tf.float32), [size])
