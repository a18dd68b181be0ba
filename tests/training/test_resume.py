"""A stopped run goes on to the weights of an unbroken one, and a different run is refused."""

import numpy as np
import pytest

from tests.ranks import extra

EXCHANGES = {
    "fp32": "",
    "q1": "-q 1 --distributed-after 64",
    "adam": "-q 4 --optimizer adam",
    "horovod": "-q 1 --engine horovod",
}
CODED = f"noisy {EXCHANGES['q1']}"
REFUSED = {
    "recipe": ("plain", "the recipe was noisy, and is now plain"),
    "layers": ("wider", "the model's layers have changed"),
    "rate": (
        "noisy --learning-rate 0.5 --seed 3",
        "--learning-rate was 0.02, and is now 0.5\n  --seed was 0",
    ),
    "shorter": ("noisy --epochs 1", "--epochs was 2, and is now 1"),
    "data": ("noisy --dataset digits", "and is now digits with 1,437 + 360 images"),
}


def in_three_goes(train, flags):
    """An epoch is 7 steps."""
    first = train(f"noisy {flags} --max-steps 3")
    second = train(f"noisy {flags} --max-steps 7 --eval-every 2", resume=first)
    return first, second, train(f"noisy {flags} --checkpoint-every 1", resume=second)


def contents(folder):
    return {
        p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file() and p.name != ".lock"
    }


@pytest.mark.parametrize(
    "name",
    [
        extra("fp32"),
        "q1",
        extra("adam"),
        pytest.param("horovod", marks=[pytest.mark.horovod, pytest.mark.extra]),
    ],
)
def test_stopping_mid_epoch_and_at_its_end_changes_nothing(train, name):
    unbroken, (_, second, resumed) = train(f"noisy {EXCHANGES[name]}"), in_three_goes(train, EXCHANGES[name])
    assert "resuming from step 3" in second.output
    assert "resuming from step 7" in resumed.output
    assert resumed.summary["weights_sha256"] == unbroken.summary["weights_sha256"]
    np.testing.assert_array_equal(resumed.column("loss"), unbroken.column("loss"))


@pytest.mark.horovod
@pytest.mark.slow
def test_the_exchanges_really_differ(train):
    summaries = {name: train(f"noisy {flags}").summary for name, flags in EXCHANGES.items()}
    assert len({summary["weights_sha256"] for summary in summaries.values()}) == len(EXCHANGES)
    assert (summaries["horovod"]["engine"], summaries["horovod"]["compression"]) == ("horovod", "q1")


@pytest.mark.slow
def test_the_warm_start_is_exact_and_ends(train):
    # With no corrupt image, which weighs a little otherwise under codes.
    fp32, warm = (train(f"noisy --dataset digits --max-steps 4 {EXCHANGES[name]}") for name in ("fp32", "q1"))
    sent = warm.column("bytes_sent")
    assert min(sent[:2]) > 5 * max(sent[2:])
    np.testing.assert_allclose(warm.column("loss")[:3], fp32.column("loss")[:3], rtol=1e-5)


def test_max_steps_ends_with_an_evaluation(train):
    first, _, resumed = in_three_goes(train, EXCHANGES["q1"])
    assert [first.summary[key] for key in ("status", "stop_reason", "val_examples")] == [
        "stopped",
        "max_steps",
        41,
    ]
    assert list(resumed.column("step", "epochs")) == [3, 4, 6, 7, 14]


@pytest.mark.parametrize("command", [CODED, f"{CODED} --max-steps 3"])
def test_a_finished_run_says_so_and_changes_nothing(train, command):
    again = train(command, resume=train(command))
    assert "already finished" in again.output
    assert contents(again.folder) == contents(train(command).folder)


@pytest.mark.extra
def test_more_epochs_extend_a_run(train):
    longer = train("noisy --epochs 3", resume=train("noisy"))
    assert longer.summary["weights_sha256"] == train("noisy --epochs 3").summary["weights_sha256"]


@pytest.mark.parametrize("name", REFUSED)
def test_a_different_run_is_refused_untouched(train, name):
    (command, message), begun = REFUSED[name], train(f"{CODED} --max-steps 3")
    run = train(command, resume=begun, status=2)
    assert message in run.output
    assert "--restart" in run.output
    assert contents(run.folder) == contents(begun.folder)


def test_restart_moves_the_old_run_aside(train):
    run = train("plain -r --max-steps 1", resume=train(CODED))
    assert (run.summary["recipe"], run.summary["steps"]) == ("plain", 1)
    assert contents(run.folder.with_suffix(".old-1")) == contents(train(CODED).folder)


@pytest.mark.extra
def test_auto_compression_is_chosen_once(train):
    begun = train("noisy --compression auto --max-steps 3")
    resumed = train("noisy --compression auto", resume=begun)
    assert "--compression auto: a step computes for" in begun.output
    assert "keeps its earlier choice" in resumed.output
    assert resumed.summary["compression"] == begun.summary["compression"]
