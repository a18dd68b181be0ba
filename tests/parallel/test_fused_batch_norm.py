import keras
import numpy as np
import pytest
import tensorflow as tf

from hvdtrain.parallel.fused_batch_norm import fuse_batch_norm


@pytest.mark.parametrize(
    ("options", "shape", "tolerance"),
    [
        ({}, (3, 2, 2, 4), 1e-4),
        ({"scale": False, "center": False}, (2, 1, 1, 4), 1e-4),
        ({}, (1, 1, 1, 4), 1e-3),
        ({"dtype": "mixed_float16"}, (3, 2, 2, 4), 2e-2),
        ({"dtype": "mixed_bfloat16"}, (3, 2, 2, 4), 1e-1),
    ],
)
def test_outputs_gradients_and_statistics_are_those_of_keras(options, shape, tolerance):
    images, direction = np.random.default_rng(0).normal(1, 2, (2, *shape)).astype(np.float32)
    results = []
    for fused in (False, True):
        model = keras.Sequential(
            [keras.Input(shape[1:]), keras.layers.BatchNormalization(momentum=0.5, **options)]
        )
        if fused:
            fuse_batch_norm(model)

        @tf.function(autograph=False)
        def step(x, model=model):
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = tf.cast(model(x, training=True), tf.float32)
                loss = tf.reduce_sum(y * direction)
            return [y, *tape.gradient(loss, [x, *model.trainable_weights])]

        results.append([*step(images), *model.get_weights(), tf.cast(model(images), tf.float32)])
        operations = {op.type for op in step.get_concrete_function(images).graph.get_operations()}
        assert ("FusedBatchNormV3" in operations) == fused
    for theirs, ours in zip(*results, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=tolerance, rtol=tolerance)
