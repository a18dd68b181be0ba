"""Whole runs under `--strategy partial` and `local`. tests/parallel has the strategies' own guarantees."""

import numpy as np
import pytest

from hvdtrain.checkpoint import Store
from tests.ranks import extra

DIGITS = "--dataset digits"
PARTIAL = "--strategy partial"
SAME = {"momentum": "", "adam": "--optimizer adam", "coded": "-q 1", "coded-adam": "-q 1 --optimizer adamw"}
STALE = f"{DIGITS} {PARTIAL} --partitions 2 --staleness 3 --average-every 4"
RESUMED = {
    "stale": f"noisy {STALE} --optimizer adam",
    "stale-coded": f"noisy {STALE} -q 4",
    "sync": f"noisy {DIGITS} {PARTIAL}",
    "ako": f"noisy {STALE} --optimizer adam --no-stand-in",
    "local": f"noisy {DIGITS} --strategy local --local-steps 3 --outer-momentum 0.3 --optimizer adam -q 2",
}


def nine_steps(train, flags=""):
    return train(f"plain {DIGITS} --max-steps 9 {flags}")


@pytest.fixture
def stale(train):
    return train(f"{RESUMED['stale']} --max-steps 14")


@pytest.fixture
def to_target(train):
    return train(f"noisy {STALE} --epochs 9 --target-accuracy 0.8 --eval-every 10")


@pytest.mark.parametrize("name", [name if name == "coded" else extra(name) for name in SAME])
def test_one_partition_is_allreduce(train, name):
    whole, partial = (
        nine_steps(train, SAME[name]),
        nine_steps(train, f"{SAME[name]} {PARTIAL} --partitions 1"),
    )
    assert partial.summary["strategy"] == "partial"
    assert partial.summary["weights_sha256"] == whole.summary["weights_sha256"]


@pytest.mark.slow
def test_nothing_stands_in_where_nothing_is_late(train):
    run = nine_steps(train, f"{SAME['adam']} {PARTIAL} --partitions 1 --stand-in")
    assert run.summary["weights_sha256"] == nine_steps(train, SAME["adam"]).summary["weights_sha256"]


@pytest.mark.slow
def test_stand_ins_keep_the_model_closer_to_that_of_allreduce(train):
    late, stood_in = (
        nine_steps(train, f"{PARTIAL} --staleness 2 {flag}").weights() - nine_steps(train).weights()
        for flag in ("--no-stand-in", "")
    )
    assert np.linalg.norm(stood_in) < np.linalg.norm(late) / 2


@pytest.mark.parametrize("name", [name if name == "stale" else extra(name) for name in RESUMED])
def test_resuming_is_exact_with_parts_under_way(train, name):
    command = f"{RESUMED[name]} --max-steps"
    unbroken, resumed = train(f"{command} 14"), train(f"{command} 14", resume=train(f"{command} 6"))
    assert "resuming from step 6" in resumed.output
    assert resumed.summary["weights_sha256"] == unbroken.summary["weights_sha256"]
    np.testing.assert_array_equal(resumed.column("loss"), unbroken.column("loss"))


def test_the_saved_model_is_the_mean_of_the_replicas(stale):
    first, second = (stale.arrays(f"rank-{rank}")["model/0"] for rank in range(2))
    assert not np.array_equal(first, second)
    np.testing.assert_array_equal(stale.arrays()["model/0"], (first + second) / 2)


@pytest.mark.extra
def test_stop_rules_hold_under_staleness(train, to_target):
    assert to_target.summary["stop_reason"] == "target_accuracy"
    assert to_target.summary["val_accuracy"] >= 0.8
    assert train(f"noisy {STALE} --epochs 100000 --time-limit 1").summary["stop_reason"] == "time_limit"


@pytest.mark.slow
def test_late_totals_leave_the_first_rows_empty_and_count_nothing_as_corrupt(stale, to_target):
    assert list(np.isnan(stale.column("loss"))) == [True] * 3 + [False] * 11
    assert to_target.summary["corrupt_images"] == 0


@pytest.mark.extra
def test_a_signal_stops_the_run_once(train):
    flags = f"{STALE} --epochs 1"
    resumed = train(f"unsignalling {flags}", resume=train(f"signalling {flags}", status=75))
    assert resumed.summary["status"] == "complete"
    assert resumed.summary["weights_sha256"] == train(f"unsignalling {flags}").summary["weights_sha256"]


@pytest.mark.slow
def test_a_bad_pass_leaves_no_trace_in_the_model(train):
    run = train(f"stumbling {DIGITS} {PARTIAL} --staleness 2 --max-steps 9")
    assert "step 3 had a non-finite gradient" in run.output
    assert run.summary["skipped_steps"] == 1
    assert np.isfinite(run.weights()).all()


@pytest.mark.parametrize("ranks", [1, extra(3)])
def test_another_world_resumes_from_the_mean(train, ranks):
    run = train(RESUMED["stale"], ranks=ranks, resume=train(f"{RESUMED['stale']} --max-steps 6"))
    assert "go on from the average" in run.output
    assert run.summary["val_accuracy"] > 0.7


@pytest.mark.extra
def test_local_steps_learn_and_the_model_that_met_the_target_is_the_one_saved(train):
    run = train(f"noisy {DIGITS} --strategy local -q 2 --epochs 9 --target-accuracy 0.8 --eval-every 20")
    assert (
        run.summary["stop_reason"] == "target_accuracy" and "local for 8 steps with staleness 2" in run.output
    )
    np.testing.assert_array_equal(run.arrays()["model/0"].ravel(), run.arrays("rank-1")["local/anchor/5"])


@pytest.mark.slow
def test_steps_in_flight_do_not_each_halve_the_loss_scale(train):
    def settled(staleness):
        flags = f"--no-stand-in --staleness {staleness} --precision mixed_float16 --epochs 4"
        run = train(f"loud {DIGITS} {PARTIAL} {flags}")
        return Store(run.folder / "checkpoints").last().info["position"]["loss_scale"]

    assert 1 < settled(16) == settled(0) < 2**13
