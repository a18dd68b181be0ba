import keras
import numpy as np
import pytest
import tensorflow as tf

from hvdtrain.exchange.formats import CODES, choose_format
from hvdtrain.recipe_client.optimizers import Optimizer
from hvdtrain.trainer.settings import Settings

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


@pytest.mark.parametrize("name", ["momentum", "nesterov", "adam", "adamw"])
@pytest.mark.parametrize("ranks", [1, 8])
def test_ranks_that_agree_propose_the_first_step_of_one_machine(name, ranks):
    """One rank also proposes all later ones."""
    start, *gradients = np.random.default_rng(0).normal(size=(6, 50)).astype(np.float32)
    whole, part = (
        Optimizer(Settings(optimizer=name, weight_decay=0.01), [tf.Variable(start)], [True]) for _ in range(2)
    )
    local, rate = part.local(CODES[1], ranks), tf.constant(0.1)
    for gradient in gradients if ranks == 1 else gradients[:1]:
        whole.apply([tf.constant(gradient)], rate)
        (direction,), commit = local.propose([tf.constant(gradient / ranks)])
        part.descend([direction * ranks], rate, ranks)
        commit()
    np.testing.assert_allclose(part.weights[0], whole.weights[0], atol=1e-4)


@pytest.mark.parametrize("signal", [0.1, 1, 10])
@pytest.mark.parametrize("ranks", [2, 8])
def test_adam_on_each_rank_moves_about_as_far_as_on_one_machine(ranks, signal):
    """Gradients are `signal` plus unit noise for each rank. One rank stands for all, as they are alike."""
    whole, part = (
        Optimizer(Settings(optimizer="adam"), [tf.Variable(tf.zeros(4000))], [False]) for _ in "ab"
    )
    local, rate, rng = part.local(CODES[1], ranks), tf.constant(1.0), np.random.default_rng(0)
    for _ in range(150):
        shares = rng.normal(signal, size=(ranks, 4000)).astype(np.float32) / ranks
        whole.apply([tf.constant(shares.sum(0))], rate)
        directions, commit = local.propose([tf.constant(shares[0])])
        part.descend(directions, rate, 1)
        commit()
    # At 8 ranks, a second moment of the rank's own squares would give 0.4.
    assert 0.7 < np.mean(part.weights[0]) / np.mean(whole.weights[0]) < 1.05


def test_a_drop_in_the_rate_scales_the_whole_velocity():
    weight = tf.Variable([0.0])
    optimizer = Optimizer(Settings(), [weight], [False])
    optimizer.apply([tf.constant([1.0])], tf.constant(1.0))
    optimizer.apply([tf.constant([0.0])], tf.constant(0.1))
    assert weight.numpy()[0] == pytest.approx(-1.09)


@pytest.mark.parametrize(
    ("transfer", "wire"), [(0.01, "none"), (0.09, "fp16"), (0.3, "q4"), (1, "rotated"), (99, "rotated")]
)
def test_auto_compression_is_the_mildest_that_hides(transfer, wire):
    assert choose_format(transfer, 0.1, low_bits=True).name == wire


@pytest.mark.parametrize(("transfer", "wire"), [(0.09, "fp16"), (0.6, "q4"), (99, "q4")])
def test_auto_compression_can_stop_at_four_bits(transfer, wire):
    assert choose_format(transfer, 0.1, low_bits=False).name == wire
