"""N ranks compute what one would, and a run moves between worlds."""

import numpy as np
import pytest

from tests.training.jobs import run_jobs

# An epoch of 203 ends in a step of 3 examples at a batch of 20, and of 1 example at a batch of 101.
SAME = {
    "momentum": "plain --global-batch-size 20",
    "adam": "plain --global-batch-size 101 --optimizer adam --label-smoothing 0.1",
}


@pytest.fixture(scope="module")
def worlds(images, tmp_path_factory):
    folder = tmp_path_factory.mktemp("worlds")
    extra = {
        1: {
            "normed": "normed --epoch-size 32 --num-classes 7",
            "accumulated": f"{SAME['momentum']} --accumulate 3",
        },
        2: {
            "normed": "normed --epoch-size 32 --num-classes 7 --sync-batch-norm",
            "accumulated": f"{SAME['momentum']} --accumulate 4",
            "begun": "plain --batch-size 10 --max-steps 4",
            "coded": "noisy --batch-size 10 --max-steps 4 -q 1",
        },
        3: {
            "../2/begun>moved": "plain --batch-size 10",
            "../2/begun>rebatched": "plain --batch-size 11 --max-steps 5",
            "../2/coded>recoded": "noisy --batch-size 10 -q 4",
            "../2/coded>uncoded": "noisy --compression fp16",
        },
    }
    runs = {}
    for ranks, jobs in extra.items():
        (folder / str(ranks)).mkdir()
        jobs = {name: f"{command} --data-dir {images}" for name, command in {**SAME, **jobs}.items()}
        runs[ranks] = run_jobs(ranks, folder / str(ranks), jobs)
    return runs


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("name", SAME)
def test_any_world_gives_one_ranks_weights_and_metrics(worlds, name, ranks):
    one, many = worlds[1][name], worlds[ranks][name]
    assert many.summary["world_size"] == ranks
    np.testing.assert_allclose(many.weights(), one.weights(), atol=1e-5)
    for column in ("loss", "accuracy", "learning_rate"):
        np.testing.assert_allclose(many.column(column), one.column(column), rtol=1e-4)
    assert many.summary["val_loss"] == pytest.approx(one.summary["val_loss"], rel=1e-4)


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_each_example_counts_once(worlds, ranks):
    summary = worlds[ranks]["momentum"].summary
    assert (summary["val_examples"], summary["steps"], summary["corrupt_images"]) == (41, 22, 2)


@pytest.mark.parametrize("ranks", [1, 2])
def test_accumulating_changes_nothing(worlds, ranks):
    np.testing.assert_allclose(
        worlds[ranks]["accumulated"].weights(), worlds[1]["momentum"].weights(), atol=1e-5
    )


def test_synchronized_batch_norm_is_one_ranks_batch_norm(worlds):
    np.testing.assert_allclose(worlds[2]["normed"].weights(), worlds[1]["normed"].weights(), atol=1e-4)


def test_resuming_on_more_ranks_keeps_the_global_batch_and_the_example(worlds):
    moved = worlds[3]["moved"]
    assert "the number of ranks was 2, and is now 3" in moved.output
    assert moved.summary["global_batch_size"] == 20
    np.testing.assert_allclose(moved.weights(), worlds[1]["momentum"].weights(), atol=1e-5)


def test_a_new_batch_size_sets_another_global_batch(worlds):
    run = worlds[3]["rebatched"]
    assert "the global batch was 20, and is now 33" in run.output
    assert run.summary["epochs"] == pytest.approx((4 * 20 + 33) / 203)


@pytest.mark.parametrize(("name", "wire"), [("recoded", "q4"), ("uncoded", "fp16")])
def test_resuming_with_another_compression_uses_the_mean_and_says_so(worlds, name, wire):
    run = worlds[3][name]
    assert f"the wire format was q1, and is now {wire}" in run.output
    assert "resumes from its mean" in run.output
    assert list(run.column("step")) == list(range(1, 23))
    assert run.summary["val_accuracy"] > 0.6
