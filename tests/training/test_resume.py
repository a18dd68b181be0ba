"""A stopped run goes on to the weights of an unbroken one, and a different run is refused."""

import numpy as np
import pytest

from tests.training.jobs import run_jobs

EXCHANGES = {
    "fp32": "",
    "q1": "-q 1 --distributed-after 64",
    "adam": "-q 4 --optimizer adam",
    "horovod": "-q 1 --engine horovod",
}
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


@pytest.fixture(scope="module")
def runs(images, tmp_path_factory):
    jobs = {}
    for name, flags in EXCHANGES.items():
        # An epoch is 7 steps.
        jobs[name] = f"noisy {flags}"
        jobs[f"{name}-3"] = f"noisy {flags} --max-steps 3"
        jobs[f"{name}-3>{name}-7"] = f"noisy {flags} --max-steps 7 --eval-every 2"
        jobs[f"{name}-7>{name}-resumed"] = f"noisy {flags} --checkpoint-every 1"
    jobs |= {f"fp32-3>{name}": command for name, (command, _) in REFUSED.items()}
    jobs |= {
        "fp32>again": "noisy",
        "fp32-3>again-3": "noisy --max-steps 3",
        "fp32>longer": "noisy --epochs 3",
        "three": "noisy --epochs 3",
        "fp32>restarted": "plain -r --max-steps 1",
        # With no corrupt image, which weighs a little otherwise under codes.
        "exact": "noisy --dataset digits --max-steps 4",
        "warm": f"noisy --dataset digits --max-steps 4 {EXCHANGES['q1']}",
        "auto-3": "noisy --compression auto --max-steps 3",
        "auto-3>auto": "noisy --compression auto",
    }
    jobs = {key: job if "--dataset" in job else f"{job} --data-dir {images}" for key, job in jobs.items()}
    return run_jobs(2, tmp_path_factory.mktemp("resume"), jobs)


def contents(folder):
    return {
        p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file() and p.name != ".lock"
    }


@pytest.mark.parametrize("name", EXCHANGES)
def test_stopping_mid_epoch_and_at_its_end_changes_nothing(runs, name):
    unbroken, resumed = runs[name], runs[f"{name}-resumed"]
    assert (unbroken.status, resumed.status) == (0, 0), unbroken.output + resumed.output
    assert "resuming from step 3" in runs[f"{name}-7"].output
    assert "resuming from step 7" in resumed.output
    assert resumed.summary["weights_sha256"] == unbroken.summary["weights_sha256"]
    np.testing.assert_array_equal(resumed.column("loss"), unbroken.column("loss"))


def test_the_exchanges_really_differ(runs):
    assert len({runs[name].summary["weights_sha256"] for name in EXCHANGES}) == len(EXCHANGES)
    assert (runs["horovod"].summary["engine"], runs["horovod"].summary["compression"]) == ("horovod", "q1")


def test_the_warm_start_is_exact_and_ends(runs):
    sent = runs["warm"].column("bytes_sent")
    assert min(sent[:2]) > 5 * max(sent[2:])
    np.testing.assert_allclose(runs["warm"].column("loss")[:3], runs["exact"].column("loss")[:3], rtol=1e-5)


def test_max_steps_ends_with_an_evaluation(runs):
    summary = runs["fp32-3"].summary
    assert (summary["status"], summary["stop_reason"], summary["val_examples"]) == (
        "stopped",
        "max_steps",
        41,
    )
    assert list(runs["fp32-resumed"].column("step", "epochs")) == [3, 4, 6, 7, 14]


@pytest.mark.parametrize(("name", "original"), [("again", "fp32"), ("again-3", "fp32-3")])
def test_a_finished_run_says_so_and_changes_nothing(runs, name, original):
    assert runs[name].status == 0
    assert "already finished" in runs[name].output
    assert contents(runs[name].folder) == contents(runs[original].folder)


def test_more_epochs_extend_a_run(runs):
    assert runs["longer"].summary["weights_sha256"] == runs["three"].summary["weights_sha256"]


@pytest.mark.parametrize("name", REFUSED)
def test_a_different_run_is_refused_untouched(runs, name):
    assert runs[name].status == 2
    assert REFUSED[name][1] in runs[name].output
    assert "--restart" in runs[name].output
    assert contents(runs[name].folder) == contents(runs["fp32-3"].folder)


def test_restart_moves_the_old_run_aside(runs):
    run = runs["restarted"]
    assert (run.summary["recipe"], run.summary["steps"]) == ("plain", 1)
    assert contents(run.folder.with_name("restarted.old-1")) == contents(runs["fp32"].folder)


def test_auto_compression_is_chosen_once(runs):
    assert "--compression auto: a step computes for" in runs["auto-3"].output
    assert "keeps its earlier choice" in runs["auto"].output
    assert runs["auto"].summary["compression"] == runs["auto-3"].summary["compression"]
