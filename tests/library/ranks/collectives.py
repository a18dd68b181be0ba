"""Imports hvdtrain before Keras, which the other scripts do the other way round."""

import hvdtrain.tensorflow as hvd

# isort: split
import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import hvdtrain.keras as hvd_keras
from hvdtrain.errors import HvdtrainError
from tests.library.checks import run_checks

hvd.init()
# Scripts choose their GPU after init, which needs TensorFlow not to have started.
tf.config.threading.set_intra_op_parallelism_threads(3)
RANK, SIZE = hvd.rank(), hvd.size()
TOTAL = SIZE * (SIZE + 1) // 2


def check_ranks():
    assert hvd.allgather_object((RANK, hvd.local_rank(), hvd.local_size())) == [
        (r, r, SIZE) for r in range(SIZE)
    ]


def check_allreduce():
    for wrap in (lambda function: function, tf.function):
        for dtype in (tf.float32, tf.float64, tf.float16, tf.int32, tf.int64):
            total = wrap(lambda x: hvd.allreduce(x, op=hvd.Sum))(tf.constant([[RANK + 1] * 3], dtype))
            assert total.dtype == dtype
            assert_array_equal(total, [[TOTAL] * 3])
        assert_allclose(wrap(hvd.allreduce)(tf.constant(RANK + 1.0)), TOTAL / SIZE, rtol=1e-6)
    assert hvd.allreduce(RANK + 1) == TOTAL // SIZE
    assert hvd.allreduce(RANK + 1.0, average=False, prescale_factor=2, postscale_factor=0.25) == TOTAL / 2
    assert hvd.allreduce(tf.zeros((0, 2))).shape == (0, 2)
    assert hvd_keras.allreduce(np.float64(RANK + 1), "named", op=hvd.Sum) == TOTAL
    assert_allclose(hvd.allreduce(keras.Variable([2.0])), [2.0], rtol=1e-6)
    for half in (hvd.Compression.fp16, hvd.Compression.bf16):
        mean = hvd.allreduce(tf.constant([60_000.0, 1.2345]), compression=half)
        assert mean.dtype == tf.float32 and abs(mean[1] - 1.2345) > 1e-5
        assert_allclose(mean, [60_000, 1.2345], rtol=1e-2)


def check_sparse_allreduce():
    own = tf.IndexedSlices(tf.ones((RANK + 1, 2)), tf.range(RANK + 1), tf.constant([SIZE, 2]))
    mean = hvd.allreduce(own)
    assert isinstance(mean, tf.IndexedSlices)
    assert_allclose(tf.convert_to_tensor(mean)[:, 0], np.arange(SIZE, 0, -1) / SIZE, rtol=1e-6)


def check_allgather_and_broadcast():
    for wrap in (lambda function: function, tf.function):
        rows = wrap(lambda x: hvd.allgather(x))(tf.fill((RANK, 2), RANK))
        assert_array_equal(rows[:, 0], [r for r in range(SIZE) for _ in range(r)])
        assert_array_equal(wrap(lambda x: hvd.broadcast(x, SIZE - 1))(tf.constant([RANK])), [SIZE - 1])
    assert_array_equal(hvd_keras.allgather([RANK == 0]), np.arange(SIZE) == 0)
    assert hvd_keras.broadcast(RANK + 5, 0) == 5


def check_collectives_have_horovods_gradients():
    x = tf.constant([1.0])
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        reduced = hvd.allreduce(x) * (RANK + 1)
        gathered = hvd.allgather(x) * (RANK + 1) * tf.range(1.0, SIZE + 1)
        sent = hvd.broadcast(x, 0) * (RANK + 1)
    assert_allclose(tape.gradient(reduced, x), [TOTAL / SIZE], rtol=1e-6)
    assert_allclose(tape.gradient(gathered, x), [TOTAL / SIZE * (RANK + 1)], rtol=1e-6)
    assert_allclose(tape.gradient(sent, x), [TOTAL / SIZE if RANK == 0 else 0], rtol=1e-6)


def check_variables_and_objects():
    for wrap in (lambda function: function, tf.function):
        variables = [
            keras.Variable(np.full((2, 3), RANK, "float32")),
            keras.Variable(np.array([RANK], "uint32"), dtype="uint32", trainable=False),
            tf.Variable(RANK, dtype=tf.int64),
            tf.Variable(RANK == 1),
            tf.Variable(tf.cast([RANK], tf.bfloat16)),
        ]
        wrap(lambda: hvd.broadcast_variables(variables, root_rank=1))()  # noqa: B023
        assert all((np.asarray(variable) == 1).all() for variable in variables)
    assert hvd.broadcast_object({"from": RANK}) == {"from": 0}
    assert hvd.broadcast_object({"from": RANK}, SIZE - 1) == {"from": SIZE - 1}
    with pytest.raises(ValueError, match="root_rank must be"):
        hvd.broadcast_object(0, SIZE)


def check_mismatches_raise_on_every_rank():
    with pytest.raises(HvdtrainError, match=r"(?s)rank 0 on .*shape \[1\].*shape \[2\]"):
        hvd.allreduce(tf.zeros(RANK + 1))
    with pytest.raises(HvdtrainError, match=r"(?s)'loss'.*'accuracy'"):
        hvd.allreduce(1.0, name="accuracy" if RANK else "loss")
    with pytest.raises(HvdtrainError, match="allgather_object"):
        hvd.allgather_object(1) if RANK else hvd.broadcast(1, 0)
    with pytest.raises(tf.errors.OpError, match="out of step"):
        tf.function(lambda x: hvd.allreduce(x))(tf.zeros(RANK + 1))
    assert hvd.allreduce(1, op=hvd.Sum) == SIZE


def check_drift_is_named():
    same, other = tf.Variable([1.0], name="same"), tf.Variable([1.0 + (RANK == 1) * 2e-7], name="other")
    hvd.check_replicas([same])
    with pytest.raises(HvdtrainError, match=r"1 of 2 variables: other:0 on rank 1 on"):
        hvd.check_replicas([same, other])


def check_shards_are_equal_and_disjoint():
    numbers = tf.data.Dataset.range(11)
    expected = list(range(RANK, 11 - 11 % SIZE, SIZE))
    unknown = numbers.filter(lambda x: x >= 0)
    assert hvd.shard(list(range(11))) == list(hvd.shard(numbers)) == list(hvd.shard(unknown)) == expected
    assert hvd.shard(numbers).cardinality() == len(expected)
    assert list(hvd.shard(numbers.repeat()).take(2)) == expected[:2]
    nested = unknown.map(lambda x: ({"ragged": tf.range(x)}, x))
    assert [len(inputs["ragged"]) for inputs, _ in hvd.shard(nested)] == expected
    assert [each["x"] for each in hvd.shard(unknown.map(lambda x: {"x": x}))] == expected
    inputs, labels = hvd.shard(({"x": np.arange(11)}, tf.range(11)))
    assert list(inputs["x"]) == list(labels) == expected
    for data, message in [([1], "cannot shard 1"), ((np.zeros(8), np.zeros(9)), "one length")]:
        with pytest.raises(ValueError, match=message):
            hvd.shard(data)
    with pytest.raises(TypeError, match="pass a tuple"):
        hvd.shard([np.zeros(8)] * SIZE)


run_checks(globals(), hvd.allgather_object)
hvd.shutdown()
assert not hvd.is_initialized()
