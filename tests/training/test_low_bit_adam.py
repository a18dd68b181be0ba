"""Under 1 and 2-bit codes, Adam runs on each rank and the codes carry its direction."""

import numpy as np
import pytest

from tests.ranks import extra

ADAM = "--dataset digits --optimizer adam --learning-rate 0.003 --weight-decay 0"


@pytest.fixture
def begun(train):
    return train(f"uneven {ADAM} -q 1 --max-steps 20")


@pytest.mark.parametrize(
    "flags",
    [
        "-q 1",
        extra("-q 2"),
        pytest.param("-q 1 --engine horovod", marks=[pytest.mark.horovod, pytest.mark.extra]),
    ],
)
@pytest.mark.slow
def test_it_keeps_up_with_fp32_where_a_block_mixes_large_and_small_gradients(train, flags):
    coded, fp32 = train(f"uneven {ADAM} {flags}"), train(f"uneven {ADAM}")
    assert coded.summary["val_loss"] == pytest.approx(fp32.summary["val_loss"], rel=0.1)
    assert "may train worse" not in coded.output


@pytest.mark.extra
def test_resuming_is_exact(train, begun):
    resumed, unbroken = train(f"uneven {ADAM} -q 1", resume=begun), train(f"uneven {ADAM} -q 1")
    assert "resuming from step 20" in resumed.output
    assert resumed.summary["weights_sha256"] == unbroken.summary["weights_sha256"]


@pytest.mark.slow
def test_a_wider_code_does_not_take_unsent_directions_for_gradients(train, begun):
    wider, fp32 = (
        train(f"uneven {ADAM} {flags} --max-steps 21", resume=begun).arrays() for flags in ("-q 4", "")
    )
    for name in fp32:
        if name.startswith("optimizer/v/"):
            assert wider[name].sum() == pytest.approx(fp32[name].sum(), rel=0.05)
    assert any(name.startswith("direction-residual/") for name in begun.arrays("rank-0"))


@pytest.mark.extra
def test_a_skipped_step_leaves_the_moments_and_their_count(train):
    runs = [train(f"stumbling {ADAM} -q 1 --max-steps {steps}") for steps in (2, 3)]
    assert list(runs[1].column("skipped")) == [0, 0, 1]
    for part in ("shared", "rank-0", "rank-1"):
        before, after = (
            {name: array for name, array in run.arrays(part).items() if name.startswith("optimizer/")}
            for run in runs
        )
        assert before
        np.testing.assert_equal(after, before)
