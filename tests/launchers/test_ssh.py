"""The documented launch lines, over ssh on two test hosts."""

import sys

import pytest

from testbed.hosts import missing, start_hosts
from tests.launch import ROOT
from tests.launchers.runs import DIGITS, SMALL_RESNET, config, steps, succeeded, summary, write_images
from tests.ranks import slow

pytestmark = [pytest.mark.cluster, pytest.mark.skipif(bool(missing()), reason=str(missing()))]


@pytest.fixture
def hosts():
    with start_hosts() as hosts:
        yield hosts


def test_hosts_need_share_neither_the_run_folder_nor_the_datas_path(hosts):
    write_images(hosts.disk("a") / "images")
    write_images(hosts.disk("b") / "images")
    run = hosts.disk("a") / "run"

    def train(data, epochs):
        folders = ("--data-dir", hosts.local / data, "--output-dir", hosts.local / "run")
        return ("hvdtrain", "resnet", *SMALL_RESNET, *folders, "-q", 1, "--epochs", epochs)

    launch = ("horovodrun", "-np", 2, "-H", "a:1,b:1")
    assert "leaked" not in succeeded(hosts.run("a", *launch, *train("images", 1), timeout=300))
    assert config(run)["hosts"] == ["a", "b"]
    assert summary(run)["val_examples"] == 9
    assert hosts.bytes_sent("a") > summary(run)["bytes_sent"] > 0
    on_b = [path.name for path in (hosts.disk("b") / "run").rglob("*") if path.is_file()]
    assert sorted(on_b) == ["rank-1.log", "step-00000003.safetensors"]

    # Resuming, rank 1 gets its weights from rank 0, has its own residuals, and finds its data elsewhere.
    (hosts.disk("b") / "images").rename(hosts.disk("b") / "moved")
    on_a, on_b = ("-np", 1, "-H", "a", *train("images", 2)), ("-np", 1, "-H", "b", *train("moved", 2))
    output = succeeded(hosts.run("a", "mpirun", *on_a, ":", *on_b, timeout=300))
    assert "resuming from step 3" in output and "from the average" not in output
    assert steps(run) == [1, 2, 3, 4, 5, 6]
    assert summary(run)["status"] == "complete"


@pytest.mark.slow
def test_saving_and_evaluating_spare_the_link(hosts):
    command = ("cifar-cnn", "--dataset", "digits", "--image-size", 16, "--batch-size", 8, "--max-steps", 10)
    often = ("--checkpoint-every", 1, "--eval-every", 1, "--output-dir", hosts.local / "run")
    succeeded(hosts.run("a", "mpirun", "-np", 2, "-H", "a,b", "hvdtrain", *command, "-q", 2, *often))
    assert hosts.bytes_sent("b") < 1.25 * summary(hosts.disk("a") / "run")["bytes_sent"]


LONG_SUM = """
import numpy as np
from hvdtrain import cluster
world = cluster.start(stall_timeout=3)
from hvdtrain.exchange.transport.mpi import MpiTransport
from tests.exchange.samples import Summer
world.heartbeat("summing")
assert Summer(MpiTransport(world, 1), [(5_000_000,)], "none").sum([np.ones(5_000_000, "f")])[0].min() == 2
"""


def test_a_transfer_that_outlasts_the_stall_timeout_is_no_stall(hosts):
    hosts.shape("15mbit")  # 20 MB take 11 s
    succeeded(hosts.run("a", "mpirun", "-np", 2, "-H", "a,b", sys.executable, "-c", LONG_SUM, cwd=ROOT))


@pytest.mark.parametrize("launcher", [slow("horovodrun"), "horovodrun with comments", "mpirun"])
def test_hostfiles_place_four_ranks_on_each_host(hosts, launcher):
    # Open MPI's file has comments, which Horovod takes only with our patch.
    hostfile = ROOT / "hostfiles" / ("horovodrun" if launcher == "horovodrun" else "openmpi")
    flags = ("--bind-to", "none") if launcher == "mpirun" else ("--network-interface", "eth0")
    mark = ("sh", "-c", f"mktemp -p {hosts.local}")
    succeeded(hosts.run("a", launcher.split()[0], "-np", 8, "--hostfile", hostfile, *flags, *mark))
    assert [len(list(hosts.disk(host).iterdir())) for host in hosts.names] == [4, 4]


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    "launch",
    [
        ("horovodrun", "-np", 8, "-H", "a:4,b:4"),
        ("mpirun", "-np", 8, "--hostfile", ROOT / "hostfiles/openmpi", "--bind-to", "none"),
    ],
    ids=["horovodrun", "mpirun"],
)
def test_eight_ranks_train(hosts, tmp_path, launch):
    succeeded(
        hosts.run("a", *launch, "hvdtrain", "resnet", *DIGITS, "--epochs", 1, cwd=tmp_path, timeout=900)
    )
    run = tmp_path / "runs/resnet"
    assert config(run)["hosts"] == list("aaaabbbb")
    assert summary(run)["status"] == "complete"
    assert summary(run)["val_examples"] == 360
    assert summary(run)["train_loss"] < 2.3  # Guessing scores ln 10.
