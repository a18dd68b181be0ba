"""Run as a script, this file is one rank of its own test."""

import importlib.util
import sys

import numpy as np
import pytest

from hvdtrain import cluster

HOROVOD = pytest.mark.skipif(not importlib.util.find_spec("horovod"), reason="needs Horovod")


@pytest.mark.parametrize(
    ("ranks", "engine"), [(2, "mpi"), pytest.param(3, "horovod", marks=[HOROVOD, pytest.mark.slow])]
)
def test_unequal_batches_give_one_process_outputs_gradients_and_statistics(tmp_path, ranks, engine):
    from tests.launch import run_ranks

    result = run_ranks(ranks, sys.executable, __file__, engine, cwd=tmp_path, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("matches") == ranks


def main(world):
    devices = cluster.load_tensorflow(world)
    import keras
    import tensorflow as tf
    from keras import layers

    from hvdtrain.exchange.engines import open_engine
    from hvdtrain.exchange.gradients import GradientExchange
    from hvdtrain.exchange.sync_batch_norm import synchronize_batch_norm

    def build():
        keras.utils.set_random_seed(0)
        images = keras.Input((4, 4, 3))
        # Parallel branches, whose collectives have no order of their own, and a nested model.
        branches = [layers.BatchNormalization(momentum=0.5)(layers.Conv2D(5, 1)(images)) for _ in range(2)]
        head = keras.Sequential([layers.Flatten(), layers.Dense(3), layers.BatchNormalization()])
        return keras.Model(images, head(keras.ops.tanh(layers.Add()(branches))))

    def forward_and_back(model, images, targets):
        with tf.GradientTape() as tape:
            outputs = model(images, training=True)
            loss = tf.reduce_sum(outputs * targets)
        return outputs, tape.gradient(loss, model.trainable_weights)[::-1]

    engine = open_engine(world, sys.argv[1], devices)
    model, reference = build(), build()
    synchronize_batch_norm(model, engine)
    exchange = GradientExchange(engine, [tuple(w.shape) for w in model.trainable_weights[::-1]], "none")

    def step(images, targets):
        outputs, gradients = forward_and_back(model, images, targets)
        return outputs, exchange.sum(gradients)[0]

    random = np.random.default_rng(0)
    images, targets = random.normal(2, 1, (7, 4, 4, 3)).astype("f4"), random.normal(size=(7, 3)).astype("f4")
    own = slice(world.rank, None, world.size)
    for run in (step, tf.function(step)):
        outputs, gradients = run(images[own], targets[own])
        expected_outputs, expected_gradients = forward_and_back(reference, images, targets)
        ours = [outputs, *gradients, *model.get_weights()]
        theirs = [expected_outputs[own], *expected_gradients, *reference.get_weights()]
        for actual, expected in zip(ours, theirs, strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=1e-4)

    # A mean far above the spread, where sums of squares would cancel, and a mask.
    values, mask = random.normal(1e4, 1, (7, 6, 2)).astype("f4"), random.random((7, 6)) < 0.7
    layer = layers.BatchNormalization(momentum=0.0)
    synchronize_batch_norm(layer, engine)
    layer(tf.constant(values[own]), mask=tf.constant(mask[own]), training=True)
    np.testing.assert_allclose(layer.moving_variance, values[mask].astype("f8").var(0), rtol=1e-2)

    model.save(f"{world.rank}.keras")
    loaded = keras.saving.load_model(f"{world.rank}.keras")
    np.testing.assert_allclose(loaded(images), reference(images), atol=1e-4)
    print("matches")
    return 0


if __name__ == "__main__":
    sys.exit(cluster.run(main))
