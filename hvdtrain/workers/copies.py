"""The workers' copies of rank 0's variables, lookup tables and other objects.

An object is known by its `id` on rank 0. Its value travels when a call first mentions it, and again after
the script has written to it. The copy is dropped when the original is collected.
"""

import functools
import io
import itertools
import pickle
import weakref
from collections.abc import Iterable, Sequence
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple, TypeVar

import cloudpickle
import keras
import numpy as np
import tensorflow as tf

from hvdtrain.cluster import World
from hvdtrain.errors import HvdtrainError
from hvdtrain.patches import compat
from hvdtrain.workers import by_value, settings
from hvdtrain.workers.script_code import pickled_by_value

T = TypeVar("T")

#: Once one call's values exceed this many bytes, the rest are broadcast instead of sent to each worker.
_MOST_INLINE = 1 << 20
_KEYS = (tf.string, tf.int64, tf.int32)
_VALUES = (tf.int64, tf.string, tf.int32, tf.float32, tf.float64, tf.bool)


class CannotSend(HvdtrainError):
    """Something that a call needs exists on rank 0 only. The message says what."""


class _Variable(NamedTuple):
    spec: tf.TensorSpec
    is_on_cpu: bool

    def read(self, handle: tf.Tensor) -> Any:
        value = np.asarray(tf.raw_ops.ReadVariableOp(resource=handle, dtype=self.spec.dtype))
        # Send only the shape of a tensor of zeros. An optimizer's state starts so, at twice the model's size.
        is_zero = value.dtype != object and not value.reshape(-1).view(np.uint8).any()
        return value.shape if is_zero else value

    def write(self, variable: tf.Variable | None, value: Any) -> tf.Variable:
        with tf.device("CPU:0" if self.is_on_cpu else None):
            dtype = self.spec.dtype
            tensor = tf.zeros(value, dtype) if isinstance(value, tuple) else tf.constant(value, dtype)
            if variable is None:
                return tf.Variable(tensor, shape=self.spec.shape, trainable=False)
            variable.assign(tensor, read_value=False)
            return variable


class _Table(NamedTuple):
    keys: tf.DType
    values: tf.DType

    def read(self, handle: tf.Tensor) -> Any:
        keys, values = tf.raw_ops.LookupTableExportV2(
            table_handle=handle, Tkeys=self.keys, Tvalues=self.values
        )
        return keys.numpy(), values.numpy()

    def write(self, handle: tf.Tensor | None, value: Any) -> tf.Tensor:
        keys, values = tf.constant(value[0], self.keys), tf.constant(value[1], self.values)
        handle = self._new() if handle is None else handle
        tf.raw_ops.LookupTableImportV2(table_handle=handle, keys=keys, values=values)
        return handle

    def _new(self) -> tf.Tensor:
        types = {"key_dtype": self.keys, "value_dtype": self.values}
        # TensorFlow supports these types only in immutable tables.
        is_static = self.values == tf.string and self.keys != tf.int64
        return (tf.raw_ops.AnonymousHashTable if is_static else tf.raw_ops.AnonymousMutableHashTable)(**types)


class Changes(NamedTuple):
    """What a worker must do before the next call, in this order."""

    settings: settings.Settings | None
    #: The keys of the results that the latest calls have kept.
    kept: list[int]
    dropped: list[int]
    #: The kind and the value of each written resource, by its key. A value of None follows in a broadcast.
    written: dict[int, tuple[_Variable | _Table, Any]]


class Originals:
    """Rank 0's record of what the workers have copies of."""

    def __init__(self, counterparts: Sequence[Any]) -> None:
        self._places = {id(each): place for place, each in enumerate(counterparts)}
        self._objects: set[int] = set()
        self._resources: dict[int, tuple[weakref.ref, _Variable | _Table]] = {}
        # Any thread may add to these three.
        self._written: set[int] = set()
        self._dropped: list[int] = []
        self._written_in_background: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._kept: list[int] = []
        self._step_inputs: set[int] = set()
        self._large: list[Any] = []
        self._settings: settings.Settings | None = None

    def has_copy(self, handle: Any) -> bool:
        return id(handle) in self._resources

    def note_writes(self, handles: Iterable[Any]) -> None:
        """Have these resources sent again before the next call. Anything else among them is ignored."""
        self._written.update(key for key in map(id, handles) if key in self._resources)

    def note_background_writes(self, handles: Iterable[Any]) -> None:
        """Have these resources sent again before every call, if a step reads them.

        The others must be left alone. A worker that runs a pipeline's function keeps its own copy up to date.
        """
        self._written_in_background.update({id(each): each for each in handles if each is not None})

    def note_step_inputs(self, handles: Iterable[Any]) -> None:
        self._step_inputs.update(key for key in map(id, handles) if key in self._resources)

    def keep(self, result: T) -> T:
        if id(result) in self._dropped:  # The id was that of an earlier object, whose copy this one replaces.
            self._dropped.remove(id(result))
        self._objects.add(id(result))
        self._kept.append(id(result))
        weakref.finalize(result, self._drop, id(result)).atexit = False
        return result

    def pickled(self, function: Any, arguments: tuple, *, has_keras_objects: bool = False) -> bytes | int:
        """Pickle a call. Without `has_keras_objects`, Keras's variables arrive as plain TensorFlow ones."""
        if not arguments and id(function) in self._objects:  # Pickling would add a tenth to a small step.
            return id(function)
        try:
            with pickled_by_value() if has_keras_objects else nullcontext():
                _Pickler(file := io.BytesIO(), self, has_keras_objects).dump((function, arguments))
        except (TypeError, AttributeError, ValueError, RuntimeError, pickle.PicklingError) as error:
            raise CannotSend(f"it cannot be pickled ({error})") from None
        return file.getvalue()

    def reference_to(self, thing: Any) -> tuple | None:
        """Return the pickle reduction by which a worker finds its copy, or None if there is no copy."""
        if id(thing) in self._objects:
            return _copy_of, (id(thing),)
        if id(thing) in self._places:
            return _counterpart, (self._places[id(thing)],)
        if isinstance(thing, tf.Variable):
            self._add(thing.handle)
            return _variable, (id(thing.handle), compat.variable_id(thing))
        if isinstance(thing, tf.Tensor) and thing.dtype == tf.resource:
            return (_handle, (id(thing),)) if self._add(thing) else (_unused_handle, ())
        return None

    def take_changes(self, *, has_new_graph: bool) -> Changes | None:
        if self._written_in_background:
            self._written.update(self._step_inputs.intersection(self._written_in_background))
        now = settings.current() if has_new_graph or self._settings is None else self._settings
        if not (self._kept or self._dropped or self._written or now != self._settings):
            return None
        dropped = [self._dropped.pop() for _ in range(len(self._dropped))]
        changes = Changes(now if now != self._settings else None, self._kept, dropped, {})
        self._settings, self._kept, size = now, [], 0
        while self._written:
            original, kind = self._resources.get(key := self._written.pop(), (None, None))
            if original and kind and (handle := original()) is not None:
                value = kind.read(handle)
                size += (own := sum(getattr(each, "nbytes", 0) for each in tf.nest.flatten(value)))
                is_inline = size <= _MOST_INLINE or not own
                changes.written[key] = kind, value if is_inline else None
                self._large += [] if is_inline else [value]
        return changes

    def send_large_values(self, world: World) -> None:
        large, self._large = self._large, []
        with world.long_phase("sending rank 0's variables"):
            for group in _groups(large):
                world.broadcast(group)

    def _add(self, handle: tf.Tensor) -> bool:
        """Track a resource. Return False if it cannot be sent, being neither a variable nor a table."""
        if (key := id(handle)) not in self._resources:
            if (kind := _kind_of(handle)) is None:
                return False
            self._resources[key] = weakref.ref(handle), kind
            self._written.add(key)
            weakref.finalize(handle, self._drop, key).atexit = False
        return True

    def _drop(self, key: int) -> None:
        self._objects.discard(key)
        self._step_inputs.discard(key)
        self._resources.pop(key, None)
        self._dropped.append(key)


def _groups(values: list[Any]) -> Iterable[list[Any]]:
    """Group values into broadcasts of about 32 MiB. Smaller ones would cost more round trips, and larger ones
    more memory, since a worker holds each group twice.
    """
    sizes = itertools.accumulate(getattr(each, "nbytes", 0) for each in values)
    for _, group in itertools.groupby(zip(sizes, values, strict=True), lambda each: each[0] >> 25):
        yield [value for _, value in group]


def _kind_of(handle: tf.Tensor) -> _Variable | _Table | None:
    if "Lookup" in repr(handle):
        # A handle does not tell the table's types, but a lookup refuses the wrong ones.
        for table in itertools.starmap(_Table, itertools.product(_KEYS, _VALUES)):
            keys, default = tf.zeros([0], table.keys), tf.zeros([], table.values)
            with suppress(tf.errors.OpError):
                tf.raw_ops.LookupTableFindV2(table_handle=handle, keys=keys, default_value=default)
                table.write(None, [each[:1] for each in table.read(handle)])
                return table
        raise CannotSend("it has a lookup table that cannot be copied")
    if (spec := compat.variable_spec(handle)) is None:
        return None
    if not spec.dtype.is_numpy_compatible:
        raise CannotSend(f"it has a variable of type {spec.dtype.name}")
    return _Variable(spec, "CPU" in handle.device)


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, originals: Originals, has_keras_objects: bool) -> None:
        super().__init__(file, 5)
        self._originals, self._has_keras_objects = originals, has_keras_objects

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, keras.Variable) and not self._has_keras_objects:
            thing = compat.unwrapped(thing)
        return (
            self._originals.reference_to(thing) or by_value.reduced(thing) or super().reducer_override(thing)
        )


# The rest runs on a worker.

_copies: dict[int, Any] = {}
#: The kept results whose keys rank 0 has not sent yet.
_kept: list[Any] = []
counterparts: list[Any] = []


def unpickled(call: Any) -> tuple[Any, tuple]:
    return (_copies[call], ()) if isinstance(call, int) else pickle.loads(call)


def forget_all() -> None:
    _copies.clear()
    _kept.clear()


def keep(result: Any) -> None:
    _kept.append(result)


def apply(changes: Changes, world: World) -> None:
    if changes.settings:
        settings.adopt(changes.settings)
    _copies.update(zip(changes.kept, _kept, strict=True))
    _kept.clear()
    for key in changes.dropped:
        _copies.pop(key, None)
    arrived: list[Any] = []
    with world.long_phase("receiving rank 0's variables"):
        for key, (kind, value) in changes.written.items():
            if value is None:
                arrived = arrived or world.broadcast([])
                value = arrived.pop(0)
            _copies[key] = kind.write(_copies.get(key), value)


def _counterpart(place: int) -> Any:
    return counterparts[place]


def _copy_of(key: int) -> Any:
    return _copies[key]


def _variable(key: int, name: str) -> tf.Variable:
    compat.set_variable_id(_copies[key], name)
    return _copies[key]


def _handle(key: int) -> tf.Tensor:
    return getattr(_copies[key], "handle", _copies[key])


def _unused_handle() -> tf.Tensor:
    return _unused_variable().handle


@functools.cache
def _unused_variable() -> tf.Variable:
    with tf.device("CPU:0"):
        return tf.Variable(0.0, trainable=False)
