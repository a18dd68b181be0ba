import time

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import hvdtrain.keras as hvd
from hvdtrain.errors import HvdtrainError
from hvdtrain.job import drift
from tests.library.models import X, Y, assert_identical_on_all_ranks, assert_matches, dense_model
from tests.ranks import Ranks, extra, on, slow

pytestmark = on(
    Ranks(2, "mpi"),
    extra(Ranks(2, "horovod", one_thread=True)),
    extra(Ranks(2, "nccl", one_thread=True)),
    slow(Ranks(3, "mpi")),
    slow(Ranks(3, "horovod")),
)


def test_as_a_barrier_it_names_the_last_rank(world):
    for wrap in (lambda function: function, tf.function):
        function = wrap(lambda: hvd.join())
        function()
        time.sleep(0.3 * (world.rank == 1))
        assert function() == 1


@pytest.mark.parametrize("traced", [False, True])
def test_a_joined_rank_adds_nothing(world, traced):
    def reductions():
        x = tf.constant([-3.0, 6.0])
        rows = hvd.allreduce(tf.IndexedSlices(x, tf.constant([1, 0]), tf.constant([2])), op=hvd.Sum)
        return [hvd.allreduce(x, op=op) for op in (hvd.Average, hvd.Min, hvd.Max)], tf.convert_to_tensor(rows)

    if world.rank == 1:
        dense, sparse = (tf.function(reductions, autograph=False) if traced else reductions)()
        assert_allclose([*dense, sparse], [np.array([-3, 6]) / world.size, [-3, 6], [-3, 6], [6, -3]])
    assert hvd.join() == 1
    with pytest.raises(HvdtrainError, match=r"waits in hvd.join\(\)"):
        hvd.broadcast(1, 0) if world.rank else hvd.join()


def batch(rank, index):
    rows = slice(2 * (8 * rank + index), 2 * (8 * rank + index + 1))
    return X[rows], Y[rows]


def gradients(model, x, y, wrap=lambda tape: tape):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(model(x) - y))
    return wrap(tape).gradient(loss, model.weights)


@pytest.mark.parametrize("way", ["traced tape", extra("eager tape"), extra("codes"), "fit"])
def test_ranks_with_5_and_8_batches_end_equal(world, way):
    if world.is_chief:  # An optimizer that one rank has used alone must not confuse the others.
        keras.optimizers.SGD().apply([tf.ones([])], [tf.Variable(0.0)])
    counts = [5] + [8] * (world.size - 1)
    model, optimizer = dense_model(), keras.optimizers.Adam(0.01)
    compression = hvd.Compression.quantized(8 if way == "codes" else 32)

    def step(x, y):
        reduced = gradients(
            model, x, y, lambda tape: hvd.DistributedGradientTape(tape, compression=compression)
        )
        optimizer.apply(reduced, model.weights)

    run = step if way == "eager tape" else tf.function(step, autograph=False)
    batches = [batch(world.rank, index) for index in range(counts[world.rank])]
    if way == "fit":
        model.compile(hvd.DistributedOptimizer(optimizer), "mse")
    for _ in range(2):
        if way == "fit":
            x, y = map(np.concatenate, zip(*batches, strict=True))
            model.fit(x, y, 2, 1, 0, [hvd.callbacks.BroadcastGlobalVariablesCallback(0)], shuffle=False)
        else:
            for x, y in batches:
                run(x, y)
        assert hvd.join() > 0
    assert_identical_on_all_ranks(optimizer.variables)

    reference, optimizer = dense_model(), keras.optimizers.Adam(0.01)
    for index in [*range(8)] * 2:
        shares = [
            gradients(reference, *batch(rank, index)) for rank, count in enumerate(counts) if index < count
        ]
        optimizer.apply([sum(each) / world.size for each in zip(*shares, strict=True)], reference.weights)
    assert_matches(model, reference, 0.05 if way == "codes" else 2e-5)


def test_a_rank_with_no_batch_at_first(world):
    weight = tf.Variable(tf.zeros(7))

    @tf.function(autograph=False)
    def gradient():
        with hvd.DistributedGradientTape(tf.GradientTape(), op=hvd.Sum) as tape:
            loss = 1.0 * weight
        return tape.gradient(loss, weight)[0]

    assert world.is_chief or gradient() == world.size - 1
    hvd.join()
    assert gradient() == world.size


def test_a_rank_that_took_no_step_needs_a_broadcast(world):
    weight, optimizer = tf.Variable(tf.zeros(13)), hvd.DistributedOptimizer(keras.optimizers.SGD(1.0))

    def train():
        if world.rank != 1:
            optimizer.apply([tf.ones(13)], [weight])
        return hvd.join()

    hvd.broadcast_variables([weight], int(train()))
    hvd.join()
    drift.check_at_the_end()
    assert_allclose(weight, [1 / world.size - 1] * 13, rtol=1e-6)
    train()
    with pytest.raises(HvdtrainError, match=r"rank 1 on .* took no step.*broadcast_variables"):
        drift.check_at_the_end()
    optimizer.apply([tf.ones(13)], [weight])
    with pytest.raises(HvdtrainError, match="drifted apart"):
        drift.check_at_the_end()
