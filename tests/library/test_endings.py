"""However a script ends on one rank, the whole job ends, with one message."""

import sys
from pathlib import Path

import pytest

from tests.launch import ROOT, run_ranks
from tests.ranks import slow

ENGINES = ["mpi", pytest.param("horovod", marks=[pytest.mark.horovod, pytest.mark.slow])]


def launch(*arguments, ranks=2, engine="mpi", cwd):
    env = {"HVDTRAIN_ENGINE": engine, "PYTHONPATH": ROOT, "TF_CPP_MIN_LOG_LEVEL": 2}
    script = Path(__file__).with_name("ending.py")
    return run_ranks(ranks, sys.executable, script, *arguments, env=env, cwd=cwd, timeout=300)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.extra
def test_an_uncaught_exception_on_one_rank_ends_the_job(tmp_path, engine):
    result = launch("raise", engine=engine, cwd=tmp_path)
    assert result.returncode == 1 and "took" not in result.stdout
    assert "rank 1 on" in result.stderr and "ZeroDivisionError: the script's own mistake" in result.stderr


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.extra
def test_a_rank_that_runs_out_of_data_is_named(tmp_path, engine):
    result = launch("short", engine=engine, cwd=tmp_path)
    assert result.returncode == 1
    assert "at the end of the script" in result.stderr and "hvd.shard()" in result.stderr


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.extra
def test_a_rank_that_goes_astray_is_named_though_the_others_have_begun_their_step(tmp_path, engine):
    result = launch("astray", engine=engine, cwd=tmp_path)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert result.stderr.count("at a train step") == 1 and "barrier" in result.stderr


@pytest.mark.extra
@pytest.mark.parametrize("ranks", [slow(1), 3])
def test_a_signal_exits_75_and_another_world_size_resumes(tmp_path, ranks):
    result = launch("signal", cwd=tmp_path)
    assert result.returncode == 75 and "Saved step 3" in result.stdout, result.stderr
    result = launch("finish", ranks=ranks, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "Resuming from step 3" in result.stdout and result.stdout.count("took 6 steps") == ranks


@pytest.mark.extra
def test_the_watchdog_names_a_rank_that_hangs_in_fit(tmp_path):
    result = launch("hang", 8, cwd=tmp_path)
    assert result.returncode == 1 and "Late: rank 1 on" in result.stderr, result.stderr


UNBROADCAST = """
import hvdtrain.tensorflow as hvd
import keras, tensorflow as tf
def main():
    hvd.init()
    weight, optimizer = tf.Variable(float(hvd.rank())), hvd.DistributedOptimizer(keras.optimizers.SGD())
    for _ in range(3):
        optimizer.apply([tf.ones([])], [weight])
    print("trained")
main()
"""


@pytest.mark.slow
def test_a_short_loop_with_no_broadcast_fails_as_it_exits(tmp_path):
    result = run_ranks(2, sys.executable, "-c", UNBROADCAST, cwd=tmp_path, timeout=300)
    assert result.returncode == 1 and result.stderr.count("drifted apart") == 1, result.stderr
    assert result.stdout.count("trained") == 2


GROUPS = """
import sys, time
if sys.argv[1] == "mpi4py":
    from mpi4py import MPI
    comm = MPI.COMM_WORLD.Split(MPI.COMM_WORLD.rank > 0)
else:
    from hvdtrain.cluster import launched_rank
    comm = [2, 1] if launched_rank() else [0]
import hvdtrain.tensorflow as hvd
hvd.init(comm=comm, stall_timeout=10)
print(f"rank {hvd.rank()} of {int(hvd.allreduce(1, op=hvd.Sum))}, NCCL {hvd.nccl_built()};", flush=True)
time.sleep(15 * (hvd.size() == 2))
"""


@pytest.mark.parametrize(
    ("given", "engine"),
    [
        pytest.param("list", "mpi", marks=pytest.mark.extra),
        pytest.param("mpi4py", "horovod", marks=[pytest.mark.horovod, pytest.mark.slow]),
    ],
)
@pytest.mark.slow
def test_groups_of_ranks_work_apart_and_end_at_different_times(tmp_path, given, engine):
    env = {"HVDTRAIN_ENGINE": engine}
    result = run_ranks(3, sys.executable, "-c", GROUPS, given, env=env, cwd=tmp_path, timeout=300)
    assert result.returncode == 0, result.stderr
    said = sorted(each.strip() for each in result.stdout.split(";")[:-1])
    assert said == [f"rank {rank} of {size}, NCCL 0" for rank, size in [(0, 1), (0, 2), (1, 2)]]
