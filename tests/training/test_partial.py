"""Whole runs under `--strategy partial`. tests/exchange has the strategy's own guarantees."""

import numpy as np
import pytest

from tests.training.jobs import run_jobs

PARTIAL = "--strategy partial"
SAME = {"momentum": "plain", "adam": "plain --optimizer adam", "coded": "plain -q 1"}
SAME["coded-adam"] = "plain -q 1 --optimizer adamw"
STALE = f"noisy {PARTIAL} --partitions 2 --staleness 3 --average-every 4"
RESUMED = {"stale": f"{STALE} --optimizer adam", "stale-coded": f"{STALE} -q 4", "sync": f"noisy {PARTIAL}"}
RESUMED["stand-in"] = f"{STALE} --optimizer adam --stand-in"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("partial")


@pytest.fixture(scope="module")
def runs(folder):
    jobs = {"target": f"{STALE} --epochs 9 --target-accuracy 0.8 --eval-every 10"}
    jobs["timed"] = f"{STALE} --epochs 100000 --time-limit 2"
    jobs["stumbling"] = f"stumbling {PARTIAL} --staleness 2 --max-steps 9"
    for name, command in SAME.items():
        jobs[name] = f"{command} --max-steps 9"
        jobs[f"{name}-partial"] = f"{command} --max-steps 9 {PARTIAL} --partitions 1"
    jobs["adam-stand-in"] = f"{SAME['adam']} --max-steps 9 {PARTIAL} --partitions 1 --stand-in"
    jobs["late"] = f"plain --max-steps 9 {PARTIAL} --staleness 2"
    jobs["stood-in"] = f"{jobs['late']} --stand-in"
    for name, command in RESUMED.items():
        jobs[name] = f"{command} --max-steps 14"
        jobs[f"{name}-begun"] = f"{command} --max-steps 6"
        jobs[f"{name}-begun>{name}-resumed"] = f"{command} --max-steps 14"
    jobs["signalled"] = STALE.replace("noisy", "signalling")
    jobs["signalled>signalled-resumed"] = jobs["unsignalled"] = STALE.replace("noisy", "unsignalling")
    return run_jobs(2, folder, {name: f"{command} --dataset digits" for name, command in jobs.items()})


@pytest.mark.parametrize("name", SAME)
def test_one_partition_is_allreduce(runs, name):
    assert runs[f"{name}-partial"].summary["strategy"] == "partial"
    assert runs[f"{name}-partial"].summary["weights_sha256"] == runs[name].summary["weights_sha256"]


def test_nothing_stands_in_where_nothing_is_late(runs):
    assert runs["adam-stand-in"].summary["weights_sha256"] == runs["adam"].summary["weights_sha256"]


def test_stand_ins_keep_the_model_closer_to_that_of_allreduce(runs):
    late, stood_in = (runs[name].weights() - runs["momentum"].weights() for name in ("late", "stood-in"))
    assert np.linalg.norm(stood_in) < np.linalg.norm(late) / 2


@pytest.mark.parametrize("name", RESUMED)
def test_resuming_is_exact_with_parts_under_way(runs, name):
    assert "resuming from step 6" in runs[f"{name}-resumed"].output
    assert runs[f"{name}-resumed"].summary["weights_sha256"] == runs[name].summary["weights_sha256"]
    np.testing.assert_array_equal(runs[f"{name}-resumed"].column("loss"), runs[name].column("loss"))


def test_the_saved_model_is_the_mean_of_the_replicas(runs):
    first, second = (runs["stale"].arrays(f"rank-{rank}")["model/0"] for rank in range(2))
    assert not np.array_equal(first, second)
    np.testing.assert_array_equal(runs["stale"].arrays()["model/0"], (first + second) / 2)


def test_stop_rules_hold_under_staleness(runs):
    assert runs["target"].summary["stop_reason"] == "target_accuracy"
    assert runs["target"].summary["val_accuracy"] >= 0.8
    assert runs["timed"].summary["stop_reason"] == "time_limit"


def test_late_totals_leave_the_first_rows_empty_and_count_nothing_as_corrupt(runs):
    assert list(np.isnan(runs["stale"].column("loss"))) == [True] * 3 + [False] * 11
    assert runs["target"].summary["corrupt_images"] == 0


def test_a_signal_stops_the_run_once(runs):
    assert runs["signalled"].status == 75
    assert runs["signalled-resumed"].summary["status"] == "complete"
    assert (
        runs["signalled-resumed"].summary["weights_sha256"] == runs["unsignalled"].summary["weights_sha256"]
    )


def test_a_bad_pass_leaves_no_trace_in_the_model(runs):
    assert "step 3 had a non-finite gradient" in runs["stumbling"].output
    assert runs["stumbling"].summary["skipped_steps"] == 1
    assert np.isfinite(runs["stumbling"].weights()).all()


def test_another_world_resumes_from_the_mean(runs, folder):
    command = f"{RESUMED['stale']} --dataset digits"
    for ranks in (1, 3):
        run = run_jobs(ranks, folder, {f"stale-begun>on-{ranks}": command})[f"on-{ranks}"]
        assert "resumes from its mean" in run.output
        assert run.summary["val_accuracy"] > 0.7
