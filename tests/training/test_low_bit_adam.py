"""Under 1 and 2-bit codes, Adam runs on each rank and the codes carry its direction."""

import numpy as np
import pytest

from tests.training.jobs import run_jobs

ADAM = "--dataset digits --optimizer adam --learning-rate 0.003 --weight-decay 0"
CODED = {"q1": "-q 1", "q2": "-q 2", "horovod": "-q 1 --engine horovod"}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    jobs = {name: f"uneven {flags}" for name, flags in {"fp32": "", **CODED}.items()}
    jobs |= {
        "begun": "uneven -q 1 --max-steps 20",
        "begun>resumed": "uneven -q 1",
        "begun>wider": "uneven -q 4 --max-steps 21",
        "begun>exact": "uneven --max-steps 21",
        "stumbling-2": "stumbling -q 1 --max-steps 2",
        "stumbling-3": "stumbling -q 1 --max-steps 3",
    }
    return run_jobs(2, tmp_path_factory.mktemp("adam"), {name: f"{job} {ADAM}" for name, job in jobs.items()})


@pytest.mark.parametrize("name", CODED)
def test_it_keeps_up_with_fp32_where_a_block_mixes_large_and_small_gradients(runs, name):
    assert runs[name].summary["val_loss"] == pytest.approx(runs["fp32"].summary["val_loss"], rel=0.1)
    assert "may train worse" not in runs[name].output


def test_resuming_is_exact(runs):
    assert "resuming from step 20" in runs["resumed"].output
    assert runs["resumed"].summary["weights_sha256"] == runs["q1"].summary["weights_sha256"]


def test_a_wider_code_does_not_take_unsent_directions_for_gradients(runs):
    wider, exact = (runs[name].arrays() for name in ("wider", "exact"))
    for name in exact:
        if name.startswith("optimizer/v/"):
            assert wider[name].sum() == pytest.approx(exact[name].sum(), rel=0.05)
    assert any(name.startswith("direction-residual/") for name in runs["begun"].arrays())


def test_a_skipped_step_leaves_the_moments_and_their_count(runs):
    assert list(runs["stumbling-3"].column("skipped")) == [0, 0, 1]
    for part in ("shared", "rank-0", "rank-1"):
        before, after = (
            {name: array for name, array in runs[run].arrays(part).items() if name.startswith("optimizer/")}
            for run in ("stumbling-2", "stumbling-3")
        )
        assert before
        np.testing.assert_equal(after, before)
