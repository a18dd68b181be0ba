"""Pickles the TensorFlow and Keras objects that a worker needs, and that plain pickle cannot handle."""

from typing import Any, NamedTuple

import keras
import tensorflow as tf

from hvdtrain.patches import compat

#: These modules' containers track their contents for saving, and fail if pickle fills them before their
#: `__init__` has run. They are sent as plain containers.
_TRACKING_MODULES = ("keras.src.utils.tracking", "tensorflow.python.trackable")


def reduced(thing: Any) -> tuple | None:
    """Return what the object's `__reduce__` should, or None if pickle's default will do."""
    if isinstance(thing, tf.Operation):
        types = [each.dtype for each in thing.outputs]
        return _op, (thing.node_def.SerializeToString(), types, id(thing.graph))
    if isinstance(thing, keras.Optimizer):  # Keras would save it to an archive, with variables of its own.
        return object.__new__, (type(thing),), vars(thing), None, None, _set_attributes
    if isinstance(
        thing, keras.Variable
    ):  # A regularizer may be the script's own, and is in the graph already.
        attributes = vars(thing) | {compat.REGULARIZER: None}
        return object.__new__, (type(thing),), attributes, None, None, _set_attributes
    if isinstance(thing, tf.distribute.Strategy):
        return tf.distribute.get_strategy, ()
    if type(thing).__module__.startswith(_TRACKING_MODULES):
        if isinstance(thing, dict):
            return dict, (), None, None, iter(thing.items())
        for kind in (list, tuple, set):
            if isinstance(thing, kind):
                return kind, (list(thing),)
    return None


def _set_attributes(thing: Any, attributes: dict[str, Any]) -> None:
    vars(thing).update(attributes)


class _Output(NamedTuple):
    dtype: tf.DType


class _Op:
    """A worker's substitute for an op of rank 0's graph, with the parts of `tf.Operation` that are used."""

    traceback = ()

    def __init__(self, definition: Any, types: list[tf.DType], graph: int) -> None:
        self.node_def, self.outputs = definition, list(map(_Output, types))
        self.name, self.type, self.device = definition.name, definition.op, definition.device
        self._key = graph, definition.name

    # An op is sent again with each program of its trace. The copies must compare equal to share a random
    # stream.

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Op) and self._key == other._key

    def get_attr(self, name: str) -> Any:
        if name not in self.node_def.attr:
            raise ValueError(f"{self.name} has no attribute {name}")
        attribute = self.node_def.attr[name]
        kind = attribute.WhichOneof("value")
        if kind == "list":
            fields = attribute.list.ListFields()
            kind, values = (fields[0][0].name, fields[0][1]) if fields else (kind, [])
            return [tf.as_dtype(each) if kind == "type" else each for each in values]
        return tf.as_dtype(attribute.type) if kind == "type" else getattr(attribute, kind) if kind else []


def _op(serialized: bytes, types: list[tf.DType], graph: int) -> _Op:
    definition = tf.compat.v1.NodeDef.FromString(serialized)
    if not compat.has_op(definition.op):
        raise LookupError(f"TensorFlow has no op {definition.op} there")
    return _Op(definition, types, graph)
