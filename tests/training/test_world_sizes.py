"""N ranks compute what one would, and a run moves between worlds."""

import numpy as np
import pytest

from tests.ranks import extra

# An epoch of 203 ends in a step of 3 examples at a batch of 20, and of 1 example at a batch of 101.
SAME = {
    "momentum": "plain --global-batch-size 20",
    "adam": "plain --global-batch-size 101 --optimizer adam --label-smoothing 0.1",
}


@pytest.fixture
def begun(train):
    return train("plain --batch-size 10 --max-steps 4")


@pytest.mark.parametrize("ranks", [2, extra(3)])
@pytest.mark.parametrize("name", ["momentum", extra("adam")])
def test_any_world_gives_one_ranks_weights_and_metrics(train, name, ranks):
    one, many = train(SAME[name], ranks=1), train(SAME[name], ranks=ranks)
    assert many.summary["world_size"] == ranks
    np.testing.assert_allclose(many.weights(), one.weights(), atol=1e-5)
    for column in ("loss", "accuracy", "learning_rate"):
        np.testing.assert_allclose(many.column(column), one.column(column), rtol=1e-4)
    assert many.summary["val_loss"] == pytest.approx(one.summary["val_loss"], rel=1e-4)


@pytest.mark.parametrize("ranks", [1, 2, extra(3)])
def test_each_example_counts_once(train, ranks):
    summary = train(SAME["momentum"], ranks=ranks).summary
    assert (summary["val_examples"], summary["steps"], summary["corrupt_images"]) == (41, 22, 2)


@pytest.mark.parametrize("ranks", [extra(1), 2])
def test_accumulating_changes_nothing(train, ranks):
    run = train(f"{SAME['momentum']} --accumulate {ranks + 2}", ranks=ranks)
    np.testing.assert_allclose(run.weights(), train(SAME["momentum"], ranks=1).weights(), atol=1e-5)


@pytest.mark.extra
@pytest.mark.parametrize("examples", [32, 37], ids=["even", "with padding"])
def test_synchronized_batch_norm_is_one_ranks_batch_norm(train, examples):
    command = f"normed --epoch-size {examples} --global-batch-size {examples} --num-classes 7"
    one, two = train(command, ranks=1), train(f"{command} --sync-batch-norm")
    np.testing.assert_allclose(two.weights(), one.weights(), atol=1e-4)


@pytest.mark.extra
def test_resuming_on_more_ranks_keeps_the_global_batch_and_the_example(train, begun):
    moved = train("plain --batch-size 10", ranks=3, resume=begun)
    assert "the number of ranks was 2, and is now 3" in moved.output
    assert moved.summary["global_batch_size"] == 20
    np.testing.assert_allclose(moved.weights(), train(SAME["momentum"], ranks=1).weights(), atol=1e-5)


@pytest.mark.slow
def test_a_new_batch_size_sets_another_global_batch(train, begun):
    run = train("plain --batch-size 11 --max-steps 5", ranks=3, resume=begun)
    assert "the global batch was 20, and is now 33" in run.output
    assert run.summary["epochs"] == pytest.approx((4 * 20 + 33) / 203)


@pytest.mark.parametrize(("flags", "wire"), [("--batch-size 10 -q 4", "q4"), ("--compression fp16", "fp16")])
@pytest.mark.extra
def test_resuming_with_another_compression_uses_the_mean_and_says_so(train, flags, wire):
    run = train(f"noisy {flags}", ranks=3, resume=train("noisy --batch-size 10 --max-steps 4 -q 1"))
    assert f"the wire format was q1, and is now {wire}" in run.output
    assert "go on from the average" in run.output
    assert list(run.column("step")) == list(range(1, 23))
    assert run.summary["val_accuracy"] > 0.6
