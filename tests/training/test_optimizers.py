import keras
import numpy as np
import pytest
import tensorflow as tf

from hvdtrain.training.auto_wire import mildest_wire
from hvdtrain.training.optimizers import Optimizer
from hvdtrain.training.settings import Settings

PEERS = {
    "sgd": lambda: keras.optimizers.SGD(0.1),
    "momentum": lambda: keras.optimizers.SGD(0.1, momentum=0.9),
    "nesterov": lambda: keras.optimizers.SGD(0.1, momentum=0.9, nesterov=True),
    "adam": lambda: keras.optimizers.Adam(0.1),
    "adamw": lambda: keras.optimizers.AdamW(0.1, weight_decay=0.01),
    "adadelta": lambda: keras.optimizers.Adadelta(0.1),
    "adagrad": lambda: keras.optimizers.Adagrad(0.1),
    # Without penalties, FTRL that starts from the given weights is Adagrad.
    "ftrl": lambda: keras.optimizers.Adagrad(0.1),
    "rmsprop": lambda: keras.optimizers.RMSprop(0.1),
}


@pytest.mark.parametrize("name", PEERS)
def test_each_optimizer_matches_keras_at_a_constant_rate(name):
    start, *gradients = np.random.default_rng(0).normal(size=(6, 50)).astype(np.float32)
    ours, theirs, peer = tf.Variable(start), keras.Variable(start), PEERS[name]()
    optimizer = Optimizer(Settings(optimizer=name, weight_decay=0.01), [ours], [True])
    for gradient in gradients:
        optimizer.apply([tf.constant(gradient)], tf.constant(0.1))
        peer.apply([tf.constant(gradient + (name != "adamw") * 0.01 * theirs.numpy())], [theirs])
    np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-4)


def test_a_drop_in_the_rate_scales_the_whole_velocity():
    weight = tf.Variable([0.0])
    optimizer = Optimizer(Settings(), [weight], [False])
    optimizer.apply([tf.constant([1.0])], tf.constant(1.0))
    optimizer.apply([tf.constant([0.0])], tf.constant(0.1))
    assert weight.numpy()[0] == pytest.approx(-1.09)


@pytest.mark.parametrize(
    ("transfer", "wire"), [(0.01, "none"), (0.09, "fp16"), (0.3, "q4"), (1, "q1"), (99, "q1")]
)
def test_auto_compression_is_the_mildest_that_hides(transfer, wire):
    assert mildest_wire(transfer, 0.1, adaptive=False) == wire


@pytest.mark.parametrize(("transfer", "wire"), [(0.09, "fp16"), (0.6, "q4"), (99, "q4")])
def test_auto_compression_keeps_four_bits_for_an_adaptive_optimizer(transfer, wire):
    assert mildest_wire(transfer, 0.1, adaptive=True) == wire
