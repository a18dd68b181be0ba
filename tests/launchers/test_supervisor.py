"""`hvdtrain launch` on test hosts that are killed, frozen and cut off. The supervisor is on `head`."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import uuid

import numpy as np
import psutil
import pytest

from hvdtrain.checkpoint import Store
from hvdtrain.errors import InputError
from testbed.hosts import missing, send, start_hosts, wait_until
from tests.commands import TINY, Run
from tests.launch import ROOT
from tests.launchers.runs import steps, succeeded
from tests.ranks import slow

pytestmark = [pytest.mark.cluster, pytest.mark.skipif(bool(missing()), reason=str(missing()))]
COUNTING = (sys.executable, ROOT / "tests/launchers/counting.py")


@pytest.fixture
def hosts():
    with start_hosts(("head", "a", "b", "c"), env={"PYTHONPATH": str(ROOT)}) as hosts:
        yield hosts


class Supervised:
    def __init__(self, hosts, folder, *flags, command=None, run=None, env=None):
        self.hosts, self.folder, self.run = hosts, folder, run or folder / "run"
        quick = ("--host-timeout", 4, "--cool-down", 1, "--events", folder / "events")
        line = ("hvdtrain", "launch", *quick, *flags, "--", *(command or (*COUNTING, self.run)))
        with (folder / "log").open("w") as log:
            self.process = hosts.start(
                "head",
                "env",
                "-C",
                folder,
                *line,
                stdout=log,
                stderr=subprocess.STDOUT,
                env=os.environ | (env or {}),
            )

    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def events(self, kind):
        entries = map(json.loads, (self.folder / "events").read_text().splitlines())
        return [entry for entry in entries if entry["event"] == kind]

    def wait_for(self, condition):
        def ready():
            assert self.process.poll() is None, self.log()
            return condition()

        try:
            wait_until(ready, "the job", 120)
        except TimeoutError:
            pytest.fail(self.log())

    def saves_on(self, hosts, run=None):
        """Wait for new checkpoints from these hosts, enough that the supervisor has heard of one."""
        store = Store((run or self.run) / "checkpoints")

        def there():
            with contextlib.suppress(InputError):
                return "".join(store.newest_info().get("hosts", ())) == hosts

        self.wait_for(there)
        step = max(store.steps())
        self.wait_for(lambda: max(store.steps()) > step + 8)

    def rank_on(self, host):
        (rank,) = (each for each in self.hosts.processes(host) if "counting" in " ".join(each.cmdline()))
        return rank

    def ends(self, status):
        assert self.process.wait(200) == status, self.log()
        wait_until(lambda: not any(map(self.hosts.processes, self.hosts.names)), "all processes to end", 30)


def test_it_outlives_a_killed_host_a_cut_link_and_rank_0s_host(hosts, tmp_path):
    secret = f"made-up-{uuid.uuid4().hex}"
    shared = {"AWS_SECRET_ACCESS_KEY": secret, "XLA_FLAGS": "--a=1 --b='2;3'", "MY_SCRIPTS_OWN": ""}
    local = {"CUDA_VISIBLE_DEVICES": "GPU-5f3c", "SSH_AUTH_SOCK": str(tmp_path / "agent")}
    job = Supervised(hosts, tmp_path, "-H", "a,b,c", env=shared | local)

    def check_variables(host):
        variables = job.rank_on(host).environ()
        assert shared.items() <= variables.items() and not local.keys() & variables.keys()
        for process in hosts.processes(*hosts.names):
            with contextlib.suppress(psutil.Error):
                assert secret not in " ".join(process.cmdline())
                assert "-x AWS_SECRET" not in " ".join(process.cmdline()), "mpirun would send it unencrypted"

    job.saves_on("abc")
    check_variables("c")
    hosts.cut("c")
    send(hosts.processes("c"), signal.SIGKILL)
    job.saves_on("ab")
    hosts.cut("b")
    job.saves_on("a")
    wait_until(lambda: not hosts.processes("b"), "the host that is cut off to clean up")
    hosts.connect("b")
    job.saves_on("ab")

    # Frozen, it keeps its lock on the run folder. Woken, it must change nothing.
    send(hosts.processes("a"), signal.SIGSTOP)
    hosts.cut("a")
    job.saves_on("b")
    send(hosts.processes("a"), signal.SIGCONT)
    job.saves_on("b")
    check_variables("b")
    (tmp_path / "enough").touch()
    job.ends(0)
    assert job.log().count("CUDA_VISIBLE_DEVICES names this host's own GPUs") == 1
    assert not [
        path for path in tmp_path.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()
    ]
    assert [each["host"] for each in job.events("host_lost")] == ["c", "b", "a"]
    assert [each["lost"] for each in job.events("failed")] == [["c"], ["b"], ["a"]]
    assert not list(job.run.glob("checkpoints/*.damaged"))


@pytest.mark.parametrize("number", [signal.SIGINT, slow(signal.SIGTERM)])
def test_a_signal_saves_first(hosts, tmp_path, number):
    job = Supervised(hosts, tmp_path, "-H", "a,b")
    job.saves_on("ab")
    job.process.send_signal(number)
    job.ends(75)
    assert Store(job.run / "checkpoints").last().info["interrupted"]
    assert len(job.events("launched")) == 1 and not list(job.run.glob("checkpoints/*.partial"))


def test_a_killed_supervisor_leaves_nothing_behind(hosts, tmp_path):
    job = Supervised(hosts, tmp_path, "-H", "a,b")
    job.saves_on("ab")
    job.process.kill()
    job.ends(-signal.SIGKILL)


def test_a_frozen_rank_counts_against_max_restarts(hosts, tmp_path):
    job = Supervised(hosts, tmp_path, "-H", "a,b", "--max-restarts", 0)
    job.saves_on("ab")
    os.kill(job.rank_on("b").pid, signal.SIGSTOP)
    job.ends(1)
    assert "b is left out: a rank has been frozen" in job.log()
    assert "gave up after --max-restarts 0: lost b" in job.log()


@pytest.mark.slow
def test_too_few_hosts_end_it(hosts, tmp_path):
    hosts.cut("b")
    job = Supervised(hosts, tmp_path, "-H", "a,b", "--min-hosts", 2)
    job.ends(1)
    assert job.events("gave_up")[0]["reason"].endswith("1 of 2 hosts can run the job, and --min-hosts is 2")


def test_without_a_shared_folder_the_run_does_not_start_afresh_in_silence(hosts, tmp_path):
    job = Supervised(hosts, tmp_path, "-H", "a,b", run=hosts.local / "run")
    job.saves_on("ab", hosts.disk("a") / "run")
    hosts.cut("a")
    job.ends(2)
    assert "needs a folder that all hosts share" in job.events("gave_up")[0]["reason"]


def test_training_through_a_lost_rank_0_gives_an_unbroken_runs_weights(hosts, tmp_path):
    flags = ("--dataset", "digits", "--epochs", 40, "--checkpoint-every", "1s", "--restart", "--output-dir")
    command = ("hvdtrain", "train", f"{TINY}:plain", *flags)
    job = Supervised(
        hosts, tmp_path, "-H", "a,b,c", "--host-timeout", 8, command=(*command, tmp_path / "run")
    )
    job.wait_for(lambda: max(Store(job.run / "checkpoints").steps(), default=0) > 200)
    hosts.cut("a")
    job.ends(0)
    assert "resuming from step" in job.log() and "moved the old run" not in job.log()
    succeeded(hosts.run("head", *command, tmp_path / "unbroken"))
    run, unbroken = Run(job.run), Run(tmp_path / "unbroken")
    assert run.summary["world_size"] == 2 and steps(job.run) == steps(unbroken.folder)
    np.testing.assert_allclose(run.weights(), unbroken.weights(), atol=1e-4)
