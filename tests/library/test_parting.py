"""Replicas that part are noticed, and those that may differ are left alone."""

from functools import partial
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import hvdtrain.keras as hvd
from hvdtrain import job as jobs
from hvdtrain.errors import HvdtrainError, InputError
from hvdtrain.job import drift
from tests.library.models import X, Y, assert_identical_on_all_ranks, dense_model, fit_together
from tests.ranks import Ranks, extra, on, slow

pytestmark = on(Ranks(2, "mpi"), slow(Ranks(3, "horovod")))
SGD, Adam, Lambda = keras.optimizers.SGD, keras.optimizers.Adam, keras.callbacks.LambdaCallback


def parted():
    return pytest.raises(HvdtrainError, match=r"drifted apart.*(kernel|bias)\S* on ranks? 1.*Likely causes")


def fit(model, *callbacks, epochs=1):
    model.fit(*hvd.shard((X, Y)), 4, epochs, 0, list(callbacks))


def compiled(seed=0, optimizer=None, **options):
    model = dense_model(seed)
    model.compile(optimizer or hvd.DistributedOptimizer(SGD()), "mse", **options)
    return model


def differ(variable):
    return len(set(hvd.allgather_object(variable.numpy().tobytes()))) == hvd.size()


def test_an_optimizer_that_is_wrapped_after_a_fit_takes_effect(world):
    model = compiled(0, SGD())
    fit(model)  # It uses nothing of ours, so it is left alone.
    assert differ(model.weights[0])
    model.optimizer = hvd.DistributedOptimizer(model.optimizer)
    with parted():
        fit(model)
    fit(model, hvd.callbacks.BroadcastGlobalVariablesCallback(0))
    assert_identical_on_all_ranks(model.weights)


def test_a_plain_optimizer_among_our_callbacks_is_noticed_early(world):
    model = dense_model()
    with parted():
        fit_together(model, "adam", epochs=100)
    assert model.optimizer.iterations == 2


def test_a_missing_broadcast(world):
    with parted():
        fit(compiled(world.rank))


@pytest.mark.parametrize("way", ["rate", extra("best weights"), extra("set weights"), extra("callback list")])
def test_a_callback_that_acts_on_one_rank(world, way):
    model = compiled()

    def act(*_):
        if world.rank == 1 and way == "rate":
            model.optimizer.learning_rate = 0.5
        elif world.rank == 1:
            model.weights[0].assign(-model.weights[0])

    callback = Lambda(on_train_end=act) if way == "best weights" else Lambda(on_epoch_end=act)
    with parted():
        if way == "callback list":
            model.fit(X, Y, 24, 1, callbacks=keras.callbacks.CallbackList([callback], model=model))
        else:
            fit(model, callback, epochs=2)


@pytest.mark.parametrize(("traced", "taped"), [(True, True), extra(False, True), extra(True, False)])
def test_a_hand_written_loop(world, traced, taped):
    model, optimizer = dense_model(world.rank), Adam() if taped else hvd.DistributedOptimizer(Adam())

    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(X) - Y))
        tape = hvd.DistributedGradientTape(tape) if taped else tape
        optimizer.apply(tape.gradient(loss, model.weights), model.weights)

    run = tf.function(step, autograph=False) if traced else step
    for index in range(20):
        run()
        if index == 0:
            hvd.broadcast_variables(model.weights, 0)
    model.weights[-1].assign_add([world.rank, 0])
    with parted():
        for _ in range(12):
            run()


def test_a_trace_from_before_the_optimizer_was_wrapped_is_refused(world):
    weight, optimizer = tf.Variable(1.0), SGD(1.0)
    optimizer.build([weight])

    def step():
        optimizer.apply([tf.constant(2.0 * world.rank)], [weight])

    trace = partial(tf.function, autograph=False)
    inner = trace(step)
    stale = [inner, trace(lambda: inner()), trace(lambda: tf.cond(weight < 9, step, lambda: None))]
    count = trace(lambda: optimizer.iterations + 0)
    for function in [*stale, count]:
        function()
    hvd.DistributedOptimizer(optimizer)
    for function in [*stale, trace(lambda: inner())]:
        with pytest.raises(InputError, match="traced before its optimizer was wrapped"):
            function()
    weight.assign(0.0)
    trace(step)()
    assert weight.numpy() == 1 - world.size and count() == 4


@pytest.mark.extra
def test_train_on_batch_is_traced_anew_once_its_optimizer_is_wrapped(world):
    model = compiled(0, SGD())
    model.train_on_batch(X[:4], Y[:4])
    hvd.DistributedOptimizer(model.optimizer)
    model.train_on_batch(X[world.rank :][:4], Y[world.rank :][:4])
    assert_identical_on_all_ranks(model.weights)


@pytest.mark.parametrize("traced", [False, True])
def test_a_short_loop_is_judged_at_the_end_of_the_script(world, traced):
    def train(steps, broadcast_after=None):
        weight = tf.Variable([float(world.rank)], name="kernel")

        def step():
            with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
                loss = 1.0 * weight
            weight.assign_sub(tape.gradient(loss, weight))

        run = tf.function(step, autograph=False) if traced else step
        for index in range(1, steps + 1):
            run()
            if index == broadcast_after:
                hvd.broadcast_variables([weight], 0)
        return weight

    # After its training, a rank may do as it likes with its weights.
    train(1, broadcast_after=1).assign_add([world.rank])
    train(6, broadcast_after=5).assign_add([world.rank])
    drift.check_at_the_end()
    train(3)
    with parted():
        drift.check_at_the_end()


@pytest.mark.extra
def test_the_switch_and_a_fit_on_one_rank(world):
    with mock.patch.object(jobs.current(), "checks_replicas", False):
        model = compiled(world.rank)
        fit(model, epochs=4)
    assert differ(model.weights[0])
    if world.is_chief:
        compiled(0, SGD()).fit(X, Y, verbose=0)
    assert hvd.allreduce(1, op=hvd.Sum) == world.size


def test_the_broadcast_leaves_out_the_optimizers_local_layers(world):
    model = dense_model(world.rank, own := keras.layers.BatchNormalization())
    values = [np.full(64, 1.0 + world.rank)] * 4
    own.set_weights(values)
    model.compile(hvd.PartialDistributedOptimizer(SGD(), local_layers=own), "mse")
    callback = hvd.callbacks.BroadcastGlobalVariablesCallback(0)
    callback.set_model(model)
    callback.on_train_begin()
    callback.on_train_batch_end(0)
    assert_allclose(own.get_weights(), values)
    assert_identical_on_all_ranks(model.layers[0].weights)


def test_local_layers_are_exempt_and_their_gradients_scaled(world):
    model = dense_model(world.rank)
    own = model.layers[-1]
    model.compile(hvd.PartialDistributedOptimizer(Adam(), local_layers=own), "mse")
    fit(model, hvd.callbacks.BroadcastGlobalVariablesCallback(0, local_variables=own.weights), epochs=4)
    assert differ(own.kernel)
    assert_identical_on_all_ranks(model.layers[0].weights)

    for scale in (True, False):
        with tf.GradientTape() as tape:
            loss = (world.rank + 1) * (tf.reduce_sum(own.bias) + tf.reduce_sum(model.weights[1]))
        tape = hvd.PartialDistributedGradientTape(tape, local_layers=[own], scale_local_gradients=scale)
        [(source, local)], [(_, shared)] = tape.get_local_and_global_gradients(loss, model.weights[1::2])
        assert source is own.bias
        assert_allclose(local, (world.rank + 1) / (world.size if scale else 1), rtol=1e-6)
        assert_allclose(shared, (world.size + 1) / 2, rtol=1e-6)


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("between", ["nothing", "clipping", "a plain tape"])
def test_a_tape_and_an_optimizer_exchange_once(world, traced, between):
    weight, optimizer = tf.Variable([0.0]), hvd.DistributedOptimizer(SGD(1.0), op=hvd.Sum)

    def step():
        with tf.GradientTape(persistent=True) as tape:
            loss, other = 1.0 * weight, weight * world.size * (world.rank == 0)
        gradient = hvd.DistributedGradientTape(tape, op=hvd.Sum).gradient(loss, weight)
        if between != "nothing":
            gradient = tf.minimum(gradient, 9.0) if between == "clipping" else tape.gradient(other, weight)
        optimizer.apply([gradient], [weight])

    (tf.function(step, autograph=False) if traced else step)()
    assert weight.numpy() == -world.size
    sent = jobs.current().replica.strategy([weight], hvd.Compression.none.wire).meter.bytes_sent
    assert sum(world.allgather(sent)) == 8 * (world.size - 1) * (2 if between == "a plain tape" else 1)


@pytest.mark.extra
def test_a_model_in_h5_trains_on_with_its_optimizer(world):
    x, y = hvd.shard((X[: 8 * world.size], Y[: 8 * world.size]))
    model = dense_model()
    model.compile(hvd.DistributedOptimizer(Adam(0.01)), "mse")
    model.fit(x, y, 4, verbose=0, shuffle=False)
    model.save(f"{world.rank}.h5")
    loaded = hvd.load_model(f"{world.rank}.h5")
    for each in (model, loaded):
        each.fit(x, y, 4, verbose=0, shuffle=False)
    assert loaded.optimizer.iterations == 4
    np.testing.assert_equal(loaded.get_weights(), model.get_weights())
