import keras
import numpy as np
import tensorflow as tf
from keras import layers

from hvdtrain import job as jobs
from hvdtrain.exchange.formats import FP32
from hvdtrain.parallel.replica import Replica, Update
from hvdtrain.parallel.sync_batch_norm import counting_only, synchronize_batch_norm
from tests.ranks import Ranks, extra, on, slow


@on(Ranks(2, "mpi"), extra(Ranks(3, "nccl", one_thread=True)), slow(Ranks(3, "horovod")))
def test_unequal_batches_give_one_process_outputs_gradients_and_statistics(world):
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

    engine = jobs.current().replica.engine
    replica = Replica(world, lambda: engine)
    model, reference = build(), build()
    synchronize_batch_norm(replica, model)
    strategy = replica.strategy(model.trainable_weights[::-1], FP32)

    def step(images, targets):
        outputs, gradients = forward_and_back(model, images, targets)
        return outputs, replica.step(strategy, Update(gradients, lambda sums: sums.values)).result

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
    synchronize_batch_norm(replica, layer)
    layer(tf.constant(values[own]), mask=tf.constant(mask[own]), training=True)
    np.testing.assert_allclose(layer.moving_variance, values[mask].astype("f8").var(0), rtol=1e-2)

    # Padding is left out, whether an example has one row or several.
    values, real = random.normal(size=(world.size, 3, 4, 2)).astype("f4"), tf.constant([1.0, 1.0, 0.0])
    layer = layers.BatchNormalization(momentum=0.0)
    synchronize_batch_norm(replica, layer)

    def padded(inputs):
        with counting_only(real):
            return layer(inputs, training=True)

    any_length = tf.function(padded, input_signature=[tf.TensorSpec([None, 1, 2])], autograph=False)
    for run, times in [(padded, 4), (any_length, 3), (any_length, 1)]:
        run(tf.constant(values[world.rank, :, :times].reshape(-1, 1, 2)))
        np.testing.assert_allclose(layer.moving_variance, values[:, :2, :times].var((0, 1, 2)), rtol=1e-4)

    model.save(f"{world.rank}.keras")
    loaded = keras.saving.load_model(f"{world.rank}.keras")
    np.testing.assert_allclose(loaded(images), reference(images), atol=1e-4)
