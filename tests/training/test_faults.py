"""One run lives through signals, a kill in a save, a damaged checkpoint and a rival job."""

import os
import signal
import subprocess

import numpy as np
import pytest

from hvdtrain.checkpoint import Store
from tests.commands import TINY, Run
from tests.launch import HVDTRAIN, run_ranks, start_ranks

pytestmark = pytest.mark.extra


def command(images, folder, recipe="noisy"):
    flags = ["-q", 1, "--epochs", 5, "--epoch-size", 3200, "--data-dir", images, "--num-classes", 7]
    return [HVDTRAIN, "train", f"{TINY}:{recipe}", *flags, "--output-dir", folder]


@pytest.fixture(scope="module")
def unbroken(images, tmp_path_factory):
    run = Run(tmp_path_factory.mktemp("unbroken"))
    done = run_ranks(2, *command(images, run.folder), timeout=300)
    assert (done.returncode, done.stderr) == (0, "")
    return run


def interrupt(job, run, number, rank):
    job.wait_until(lambda: "  accuracy " in job.output(), timeout=200)
    os.kill(job.process.pid if rank is None else job.rank_pids()[rank], number)
    done = job.wait()
    assert done.returncode == 75, job.output()
    assert job.survivors() == []
    assert run.summary["status"] == "interrupted"
    assert (run.folder / f"checkpoints/step-{run.summary['steps']:08d}").is_dir()
    return done


def finish(images, run, unbroken):
    done = run_ranks(2, *command(images, run.folder), timeout=300)
    assert done.returncode == 0, done.stderr
    assert run.summary["weights_sha256"] == unbroken.summary["weights_sha256"]
    np.testing.assert_array_equal(run.column("loss"), unbroken.column("loss"))
    np.testing.assert_array_equal(run.column("val_loss", "epochs"), unbroken.column("val_loss", "epochs"))
    return done


def test_signals_save_and_exit_75_and_a_rival_is_refused(images, tmp_path, unbroken):
    run = Run(tmp_path)
    with start_ranks(2, *command(images, tmp_path)) as job:
        job.wait_until(lambda: "  output " in job.output(), timeout=200)
        held = job.rank_pids()[1]
        os.kill(held, signal.SIGSTOP)
        rival = run_ranks(2, *command(images, tmp_path), "--restart")
        os.kill(held, signal.SIGCONT)
        interrupt(job, run, signal.SIGTERM, rank=1)
    assert rival.returncode == 2
    assert rival.stderr.count("another job is using the run folder") == 1
    with start_ranks(2, *command(images, tmp_path), launcher="horovodrun") as job:
        interrupt(job, run, signal.SIGUSR1, rank=None)
    with start_ranks(2, *command(images, tmp_path)) as job:
        interrupt(job, run, signal.SIGINT, rank=0)
    finish(images, run, unbroken)


def test_a_kill_in_a_save_and_a_damaged_checkpoint_fall_back(images, tmp_path, unbroken):
    assert run_ranks(2, *command(images, tmp_path, "dying"), timeout=300).returncode != 0
    assert list(tmp_path.glob("checkpoints/.writer-*/step-00000300.new/*"))
    damaged = tmp_path / "checkpoints/step-00000200/rank-0.safetensors"
    damaged.write_bytes(damaged.read_bytes()[:-4] + b"flip")
    done = finish(images, Run(tmp_path), unbroken)
    assert (
        "step-00000200 is damaged (rank-0.safetensors fails its checksum); using step-00000100" in done.stderr
    )
    assert "the save of step-00000300 did not finish" in done.stderr


def test_term_to_the_launcher_leaves_no_process_and_the_run_resumes(images, tmp_path, unbroken):
    with start_ranks(2, *command(images, tmp_path)) as job:
        job.wait_until(lambda: "epoch 1/5" in job.output(), timeout=200)
        job.process.terminate()
        job.wait()
        assert job.survivors() == []
    assert "resuming from step" in finish(images, Run(tmp_path), unbroken).stdout


@pytest.fixture
def small_disk(tmp_path):
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=400k", "small", tmp_path], capture_output=True
    ).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


@pytest.mark.slow
def test_a_full_disk_ends_the_run_and_keeps_the_last_checkpoint(images, small_disk, unbroken):
    done = run_ranks(2, *command(images, small_disk), timeout=300)
    assert done.returncode == 1
    (error,) = (line for line in done.stderr.splitlines() if "hvdtrain: error" in line)
    assert "No space left on device" in error
    assert "Traceback" not in done.stderr
    subprocess.run(["mount", "-o", "remount,size=50m", small_disk], check=True)
    last = max(Store(small_disk / "checkpoints").steps())
    done = finish(images, Run(small_disk), unbroken)
    assert f"resuming from step {last} " in done.stdout
    assert f"the save of step-{last + 100:08d} did not finish" in done.stderr
