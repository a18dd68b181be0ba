import os
import re
import signal
import sys
import time

import pytest

from tests.cluster.faulty import command
from tests.launch import run_ranks, run_together, start_ranks

SIGNALS = [("SIGUSR1", "step", 0), ("SIGTERM", "step", 1), ("SIGINT", "step", 2), ("SIGUSR1", "start-up", 1)]


def assert_saved_together(result, size):
    steps = re.findall(r"saved at step (\d+)", result.stdout)
    assert result.returncode == 75, result.stderr
    assert len(steps) == size
    assert len(set(steps)) == 1


def wait_for_training(job):
    job.wait_until(lambda: job.output().count("is training") == job.size)


@pytest.fixture(scope="module")
def results():
    return run_together(3, {case: command(*case) for case in SIGNALS})


@pytest.mark.parametrize("case", SIGNALS, ids=str)
def test_a_signal_to_one_rank_stops_all_at_one_step(results, case):
    assert_saved_together(results[case].result(), 3)


@pytest.mark.parametrize("launcher", ["mpirun", "horovodrun"])
def test_usr1_to_the_launcher_comes_back_as_75(launcher):
    with start_ranks(2, *command("endless"), launcher=launcher) as job:
        wait_for_training(job)
        job.process.send_signal(signal.SIGUSR1)
        assert_saved_together(job.wait(), 2)
        assert job.survivors() == []


@pytest.mark.parametrize("launcher", ["mpirun", pytest.param("horovodrun", marks=pytest.mark.slow)])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda n: n.name)
def test_ending_the_launcher_leaves_no_process(launcher, number):
    with start_ranks(2, *command("endless"), launcher=launcher) as job:
        wait_for_training(job)
        job.process.send_signal(number)
        assert job.wait().returncode != 0
        assert job.survivors() == []


def test_killing_the_launcher_during_start_up_leaves_no_process():
    with start_ranks(2, *command("pause", "start-up", 1)) as job:
        job.wait_until(lambda: "fault at" in job.output())
        job.process.kill()
        assert job.survivors() == []


def test_a_second_ctrl_c_quits_at_once():
    with start_ranks(1, *command("hang", "step", 0), launcher=None) as job:
        job.wait_until(lambda: "fault at" in job.output())
        os.kill(job.process.pid, signal.SIGINT)
        time.sleep(2)
        assert job.process.poll() is None
        os.kill(job.process.pid, signal.SIGINT)
        assert job.wait().returncode == 130


FORKING = """
import multiprocessing, signal, time
from hvdtrain import cluster

def status_after_term(pause):
    worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=[3])
    worker.start()
    time.sleep(pause)
    worker.terminate()
    worker.join()
    return worker.exitcode

world = cluster.start()
cluster.catch_signals()
cluster.catch_signals()
assert [status_after_term(pause) for pause in (0, 0, 0, 0.2)] == [-signal.SIGTERM] * 4
assert not world.interrupted
signal.raise_signal(signal.SIGTERM)
assert world.interrupted
"""


def test_term_ends_a_forked_worker_and_only_asks_the_rank_to_stop():
    result = run_ranks(2, sys.executable, "-c", FORKING)
    assert result.returncode == 0, result.stderr


RUNNING_A_PROGRAM = """
import os, signal, subprocess, sys, time
from hvdtrain import cluster

world = cluster.start()
cluster.catch_signals()
child = subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE)
for pid in (child.pid, os.getpid()):
    os.kill(pid, signal.SIGUSR1)
while not world.interrupted:
    time.sleep(0.01)
child.communicate(b"\\n")
assert child.returncode == 0, child.returncode
assert os.environ["RDMAV_FORK_SAFE"] == "1"
"""


def test_slurm_s_warning_to_all_processes_spares_a_program_that_the_rank_runs():
    result = run_ranks(2, sys.executable, "-c", RUNNING_A_PROGRAM, timeout=30)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("job", "handler", "status"),
    [
        ({}, "signal.SIG_DFL", -signal.SIGUSR1),
        ({"SLURM_JOB_ID": 7}, "signal.SIG_DFL", 0),
        ({"SLURM_JOB_ID": 7}, "lambda *_: os._exit(9)", 9),
    ],
)
def test_slurms_warning_kills_no_script_and_reaches_its_own_handler(job, handler, status):
    code = (
        f"import os, signal, time; from hvdtrain import cluster; signal.signal(signal.SIGUSR1, {handler});"
        "cluster.start(); os.kill(os.getpid(), signal.SIGUSR1); time.sleep(0.3)"
    )
    assert run_ranks(1, sys.executable, "-c", code, launcher=None, env=job).returncode == status
