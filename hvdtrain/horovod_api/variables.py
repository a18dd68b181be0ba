"""Horovod's collectives on variables and on Python objects."""

from collections.abc import Iterable
from typing import Any, TypeVar

import tensorflow as tf

from hvdtrain import job as jobs
from hvdtrain.cluster import World
from hvdtrain.horovod_api.arguments import refuse
from hvdtrain.horovod_api.collectives import check_root
from hvdtrain.job import drift
from hvdtrain.job.sync import describe
from hvdtrain.parallel.tensorflow.base_engine import Engine
from hvdtrain.patches.compat import is_seed, unwrapped
from hvdtrain.patches.weights import only_variables

T = TypeVar("T")


@tf.autograph.experimental.do_not_convert
def broadcast_variables(
    variables: Iterable[Any], root_rank: int, process_set: Any = None, inplace: bool = False
) -> None:
    """Set Keras or TensorFlow variables to the root's values. Each rank keeps its own layers' seeds."""
    refuse("broadcast_variables", process_set=(process_set, None))
    check_root(root_rank)
    job = jobs.current()
    shared = [unwrapped(variable) for variable in only_variables(variables) if not is_seed(variable)]
    if job.world.size == 1:
        return
    engine = job.replica.engine
    with job.synchronizer.before(f"broadcast_variables from rank {root_rank} of {describe(shared)}"):
        for variable in shared:
            variable.assign(_from_root(engine, variable.read_value(), root_rank))
    drift.note_agreement(shared)


@tf.autograph.experimental.do_not_convert
def broadcast_(
    variables: Iterable[Any], root_rank: int, name: str | None = None, process_set: Any = None
) -> list[tf.Tensor]:
    """Like `broadcast_variables`, but also return the new values."""
    variables = list(variables)
    broadcast_variables(variables, root_rank, process_set)
    return [unwrapped(variable).read_value() for variable in variables]


def broadcast_object(
    obj: T, root_rank: int = 0, session: Any = None, name: str | None = None, process_set: Any = None
) -> T:
    """Return the root's picklable object on every rank."""
    refuse("broadcast_object", session=(session, None), process_set=(process_set, None))
    check_root(root_rank)
    return _sync(f"broadcast_object from rank {root_rank}", name).broadcast(obj, root_rank)


def allgather_object(
    obj: T, session: Any = None, name: str | None = None, process_set: Any = None
) -> list[T]:
    """Return every rank's picklable object, by rank."""
    refuse("allgather_object", session=(session, None), process_set=(process_set, None))
    return _sync("allgather_object", name).allgather(obj)


def _from_root(engine: Engine, value: tf.Tensor, root: int) -> tf.Tensor:
    """Broadcast a tensor as raw bytes, which every engine can send, whatever the tensor's type."""
    if value.dtype == tf.string:
        # Only the root knows the length, so use an allgather to which the other ranks contribute nothing.
        text = tf.io.serialize_tensor(value) if engine.world.rank == root else ""
        codes = tf.cast(engine.allgather(tf.io.decode_raw(text, tf.uint8)), tf.int32)
        alphabet = [bytes([code]) for code in range(256)]
        return tf.io.parse_tensor(tf.strings.reduce_join(tf.gather(alphabet, codes)), tf.string)
    flat = tf.reshape(value, [-1])
    raw = flat if flat.dtype.size == 1 else tf.bitcast(flat, tf.uint8)
    received = engine.broadcast(raw, root)
    return tf.reshape(received if raw is flat else tf.bitcast(received, flat.dtype), tf.shape(value))


def _sync(kind: str, name: str | None) -> World:
    job = jobs.current()
    job.synchronizer.sync(f"{kind} {name!r}" if name else kind)
    return job.world
