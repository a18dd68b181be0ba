"""The scripts in slurm/, on a private Slurm with two nodes."""

import os
import shutil
import signal

import psutil
import pytest

from testbed.hosts import wait_until
from testbed.slurm import missing, start_slurm
from tests.launch import ROOT
from tests.launchers.runs import DIGITS, SMALL_RESNET, config, has_checkpoint, steps, summary, write_images
from tests.scripts.notebooks import MODEL, write_notebook

pytestmark = [pytest.mark.cluster, pytest.mark.skipif(bool(missing()), reason=str(missing()))]
ENDLESS = (*DIGITS, "--epochs", 10_000, "--checkpoint-every", 5)
LAUNCHERS = [pytest.param("", id="srun"), pytest.param("mpirun", marks=pytest.mark.slow)]


@pytest.fixture(scope="module")
def slurm():
    with start_slurm() as slurm:
        yield slurm


class Job:
    """A job submitted from an empty folder. Keyword arguments are its environment."""

    def __init__(self, slurm, folder, script, *flags, sbatch=("--nodes=2",), **env):
        folder.mkdir(exist_ok=True)
        self.slurm, self.run = slurm, folder / "my run"
        variables = [f"{name}={value}" for name, value in {"OUTPUT_DIR": self.run, **env}.items()]
        script = ROOT / "slurm" / script
        self.id = slurm.run("env", *variables, "sbatch", "--parsable", *sbatch, script, *flags, cwd=folder)
        self._log = folder / f"slurm-{self.id}.out"

    def log(self):
        return self._log.read_text() if self._log.exists() else ""

    def wait_until(self, condition, timeout=400):
        def ready():
            over = self.slurm.field(self.id, "State") in ("COMPLETED", "FAILED", "CANCELLED")
            met = condition()
            assert met or not over, self.log()
            return met

        wait_until(ready, f"the job of {self._log}", timeout)

    def wait_for_checkpoint(self):
        self.wait_until(lambda: has_checkpoint(self.run))

    def ranks(self, host):
        processes = map(psutil.Process, self.slurm.hosts.pids(host))
        return [process.pid for process in processes if process.name() == "hvdtrain"]

    def assert_ends(self, state, restarts):
        ended = self.slurm.wait(self.id, timeout=500), self.slurm.field(self.id, "RestartCnt")
        assert ended == (state, str(restarts)), self.log()


@pytest.fixture
def submit(slurm, tmp_path):
    yield lambda *words, folder="submit here", **options: Job(slurm, tmp_path / folder, *words, **options)
    slurm.run("scancel", "--user=root")


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_warned_job_saves_requeues_and_resumes(slurm, submit, tmp_path, launcher):
    data = write_images(tmp_path / "my images")
    flags = (*SMALL_RESNET, "--epochs", 40, "--restart")
    job = submit("resnet.sh", *flags, DATA_DIR=data, STAGE_DIR=slurm.hosts.local, LAUNCHER=launcher)
    job.wait_for_checkpoint()
    slurm.run("scancel", "--batch", "--signal=USR1", job.id)
    assert len(list(slurm.hosts.disk("b").rglob("*.png"))) == 105
    job.assert_ends("COMPLETED", restarts=1)

    assert job.log().count(f": {launcher or 'srun --mpi=pmix'} ") == 2
    assert "resuming from step" in job.log()
    assert steps(job.run) == list(range(1, 121))
    assert "moved the old run" not in job.log()
    assert config(job.run)["hosts"] == ["a", "b"]
    assert f"--data-dir={slurm.hosts.local}/hvdtrain-job-{job.id}/my images" in config(job.run)["command"]
    assert not list(slurm.hosts.disk("a").parent.rglob("*.png"))


SCRIPT = """
import os, sys, time, keras, numpy as np
import hvdtrain.keras as hvd

hvd.init()
assert sys.argv[1:] == ["$(two words)"] and "hvdtrain-job" in os.environ["DATA_DIR"]
model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
model.compile("sgd", "mse")
hvd.distribute(model, output_dir=os.environ["OUTPUT_DIR"])
pause = 0 if os.environ.get("SLURM_RESTART_COUNT") else 0.5
dawdle = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: time.sleep(pause))
model.fit(np.ones((12, 1)), np.ones(12), 4, 30, 0, [dawdle])
"""


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_script_is_requeued_too(slurm, submit, tmp_path, launcher):
    (tmp_path / "my script.py").write_text(SCRIPT)
    (tmp_path / "data").mkdir()
    variables = {"DATA_DIR": tmp_path / "data", "STAGE_DIR": slurm.hosts.local, "LAUNCHER": launcher}
    job = submit("script.sh", tmp_path / "my script.py", "$(two words)", **variables)
    job.wait_for_checkpoint()
    slurm.run("scancel", "--batch", "--signal=USR1", job.id)
    job.assert_ends("COMPLETED", restarts=1)
    assert "Resuming from step" in job.log()
    assert steps(job.run) == list(range(1, 91)) and config(job.run)["hosts"] == ["a", "b"]


@pytest.mark.slow
def test_each_task_of_an_array_minds_itself(slurm, tmp_path):
    # Task 1 has the array's own id, and asks to be requeued once.
    program = "import hvdtrain; from os import getenv as e; "
    program += "exit(75 * (e('SLURM_ARRAY_TASK_ID') == '1' and not e('SLURM_RESTART_COUNT')))"
    script = ROOT / "slurm/script.sh"
    submit = ("env", "LAUNCHER=srun --mpi=none", "sbatch", "--parsable", "--array=0-1", script, "-c", program)
    array = slurm.run(*submit, cwd=tmp_path)
    wait_until(lambda: not slurm.run("squeue", "--noheader"), "the array to end", 300)
    for task in "01":
        assert slurm.field(f"{array}_{task}", "State") == "COMPLETED"
        assert slurm.field(f"{array}_{task}", "RestartCnt") == task


@pytest.mark.parametrize(
    ("launcher", "given", "gpus"),
    [("", True, "GPUS_PER_TASK"), ("", True, "NTASKS_PER_GPU"), ("mpirun", False, "GPUS_PER_TASK")],
)
def test_plain_srun_is_tried_and_only_srun_gets_the_cpus(submit, tmp_path, launcher, given, gpus):
    """These stand in for a site where srun starts MPI by itself."""
    for name in ("srun", "mpirun"):
        (tmp_path / name).write_text(
            '#!/bin/sh\ncase "$*" in *--mpi=*) exit 1;; esac\nenv | grep SRUN_CPUS\nexit 0'
        )
        (tmp_path / name).chmod(0o755)
    scripts = shutil.copytree(ROOT / "slurm", tmp_path / "scripts")
    # The test nodes have no GPU to ask for, so this sets what `sbatch --gpus-per-task=1` would.
    (scripts / "site.sh").write_text(f"PATH={tmp_path}:$PATH SLURM_{gpus}=1")
    job = submit(scripts / "script.sh", "x.py", sbatch=("--cpus-per-task=2",), LAUNCHER=launcher)
    job.assert_ends("COMPLETED", restarts=0)
    assert f": {launcher or 'srun'} -" in job.log() and "SRUN_CPUS" not in job.log()
    assert ("--cpus-per-task=2 --gpu-bind=none" in job.log()) == given


def test_rank_0_may_work_on_after_the_others_have_ended(submit, tmp_path):
    script = (
        "import time\nimport hvdtrain.keras as hvd\nhvd.init()\nfirst = hvd.rank() == 0\nhvd.shutdown()\n"
    )
    (tmp_path / "late.py").write_text(f"{script}if first:\n    time.sleep(11)\n    print('all done')\n")
    job = submit("script.sh", tmp_path / "late.py", LAUNCHER="srun --mpi=pmix")
    job.assert_ends("COMPLETED", restarts=0)
    assert "all done" in job.log()


@pytest.mark.parametrize("launcher", ["srun --mpi=none", pytest.param("mpirun", marks=pytest.mark.slow)])
def test_the_jobs_variables_reach_all_ranks_though_sbatch_exports_only_some(submit, tmp_path, launcher):
    scripts = shutil.copytree(ROOT / "slurm", tmp_path / "scripts")
    (scripts / "site.sh").write_text(f"export XLA_FLAGS=--from-site LAUNCHER='{launcher}'")
    sbatch = ("--nodes=2", "--export=PATH,OMPI_ALLOW_RUN_AS_ROOT,OMPI_ALLOW_RUN_AS_ROOT_CONFIRM,SLURM_CONF")
    program = "import hvdtrain, os; print(os.getenv('XLA_FLAGS'))"
    job = submit(scripts / "script.sh", "-c", program, sbatch=sbatch)
    job.assert_ends("COMPLETED", restarts=0)
    assert job.log().count("--from-site") == 2, job.log()


@pytest.mark.slow
@pytest.mark.parametrize("words", [("-u", "train.py"), ("-um", "train"), ("train.ipynb",)], ids=" ".join)
def test_a_plain_script_is_shared_however_it_is_named(submit, tmp_path, words):
    code = f"import sys\nprint('begun', sys.argv[1:])\n{MODEL}model.fit(x, y, 4, verbose=0)"
    (tmp_path / "train.py").write_text(code)
    write_notebook(tmp_path / "train.ipynb", code)
    job = submit("script.sh", *words, "-u", folder=".")
    job.assert_ends("COMPLETED", restarts=0)
    assert job.log().count("begun ['-u']") == 1 and config(job.run)["hosts"] == ["a", "b"]


def test_script_sh_needs_a_script(submit):
    job = submit("script.sh", sbatch=())
    job.assert_ends("FAILED", restarts=0)
    assert "name your script" in job.log()


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_scancel_does_not_requeue(slurm, submit, launcher):
    job = submit("resnet.sh", *ENDLESS, LAUNCHER=launcher)
    job.wait_for_checkpoint()
    slurm.run("scancel", job.id)
    job.assert_ends("CANCELLED", restarts=0)
    assert "requeueing" not in job.log()
    assert has_checkpoint(job.run)


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_crash_does_not_requeue(submit, launcher):
    job = submit("resnet.sh", *ENDLESS, LAUNCHER=launcher)
    job.wait_for_checkpoint()
    (victim,) = job.ranks("b")
    os.kill(victim, signal.SIGKILL)
    job.assert_ends("FAILED", restarts=0)
    assert job.ranks("a") == []


@pytest.mark.parametrize("command", ["resnet", "resnet50", "inception", "alexnet", "benchmark"])
def test_each_script_passes_arguments_to_its_command(slurm, submit, tmp_path, command):
    scripts = shutil.copytree(ROOT / "slurm", tmp_path / "my scripts")
    job = submit(scripts / f"{command}.sh", "--no-such-flag", "$(touch run); *", sbatch=(), LAUNCHER="mpirun")
    job.assert_ends("FAILED", restarts=0)
    assert f"unknown argument --no-such-flag (see `hvdtrain {command} --help`)" in job.log()
    assert slurm.field(job.id, "exit_code") == str(2 << 8)
    assert not list(tmp_path.rglob("run"))


def test_missing_data_stops_the_staging(slurm, submit, tmp_path):
    job = submit("resnet.sh", DATA_DIR=tmp_path / "absent", STAGE_DIR=slurm.hosts.local)
    job.assert_ends("FAILED", restarts=0)
    assert f"could not copy DATA_DIR ({tmp_path}/absent)" in job.log()


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_preempted_job_resumes(slurm, submit, launcher):
    job = submit("resnet.sh", *DIGITS, "--epochs", 8, "--checkpoint-every", 7, LAUNCHER=launcher)
    job.wait_for_checkpoint()
    slurm.run("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")
    job.assert_ends("COMPLETED", restarts=1)
    assert "resuming from step" in job.log()
    assert steps(job.run) == list(range(1, 8 * 45 + 1))
    if not launcher:
        assert "interrupted" in job.log().lower()


@pytest.mark.slow
def test_slurm_warns_before_the_time_limit(slurm, submit):
    job = submit("resnet.sh", *ENDLESS, sbatch=("--nodes=2", "--time=60"))
    job.wait_for_checkpoint()
    slurm.run("scontrol", "update", f"JobId={job.id}", "TimeLimit=3")
    job.wait_until(lambda: slurm.field(job.id, "RestartCnt") == "1")
    assert summary(job.run)["status"] == "interrupted"
    assert summary(job.run)["steps"] == steps(job.run)[-1]


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_inception_requeued_ends_with_the_weights_of_an_unbroken_job(slurm, submit):
    flags = ("--dataset", "synthetic", "--num-classes", 10, "--image-size", 139, "--global-batch-size", 4)
    flags += ("--max-steps", 12, "--checkpoint-every", 4, "--deterministic", "--restart")
    unbroken = submit("inception.sh", *flags, folder="unbroken")
    unbroken.assert_ends("COMPLETED", restarts=0)

    job = submit("inception.sh", *flags)
    job.wait_for_checkpoint()
    slurm.run("scancel", "--batch", "--signal=USR1", job.id)
    job.assert_ends("COMPLETED", restarts=1)
    assert "resuming from step" in job.log()
    assert summary(job.run)["world_size"] == 2
    assert summary(job.run)["weights_sha256"] == summary(unbroken.run)["weights_sha256"]


@pytest.mark.slow
def test_the_benchmark_takes_its_world_from_the_allocation(submit, tmp_path):
    flags = ("--model", "resnet", "--batch-size", 4, "--num-batches", 2, "--num-warmup-batches", 1)
    job = submit("benchmark.sh", *flags, "--json", tmp_path / "out.json", sbatch=("--ntasks=3",))
    job.assert_ends("COMPLETED", restarts=0)
    assert '"world_size": 3' in (tmp_path / "out.json").read_text()
