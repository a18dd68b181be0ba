"""A private Slurm whose two nodes are test hosts.

    python -m testbed.slurm -- sbatch --wait --nodes=2 slurm/resnet.sh --dataset digits --epochs 1

Jobs in the partition `urgent` preempt those in the default one, `normal`. Needs root.
"""

import argparse
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from testbed import hosts as test_hosts
from testbed.hosts import Hosts, Word, start_hosts, wait_until

_PACKAGES = {"slurmctld": "slurmctld", "slurmd": "slurmd", "sbatch": "slurm-client", "munged": "munge"}

# A requeued job waits for cred_expire, which is two minutes by default.
_CONFIG = """\
ClusterName=testbed
SlurmctldHost=a
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
TmpFS={local}
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerType=sched/builtin
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=a,b CPUs=2
PartitionName=normal Nodes=a,b Default=YES PriorityTier=1 GraceTime=60
PartitionName=urgent Nodes=a,b PriorityTier=2
"""


def missing() -> str | None:
    """Say what this machine lacks for a private Slurm, or None if it has everything."""
    return test_hosts.missing(_PACKAGES)


class Slurm:
    """A running Slurm. Its controller and its clients run on host `a`."""

    def __init__(self, hosts: Hosts) -> None:
        self.hosts = hosts

    def run(self, *argv: Word, cwd: Path | None = None) -> str:
        """Run a client such as sbatch or scancel, and return its output."""
        return self.hosts.run("a", *argv, cwd=cwd, check=True).stdout.strip()

    def field(self, job: str, name: str) -> str:
        """Return one of squeue's fields, such as State or RestartCnt."""
        return self.run("squeue", "--noheader", "--states=all", f"--jobs={job}", f"--Format={name}")

    def wait(self, job: str, timeout: float = 300) -> str:
        """Wait until the job has left the queue for good, and return its last state."""
        queued = ("squeue", "--noheader", "--format=%i")
        wait_until(lambda: job not in self.run(*queued).split(), f"job {job} to end", timeout)
        return self.field(job, "State")


@contextmanager
def start_slurm() -> Iterator[Slurm]:
    """Start munge, the controller and two nodes, `a` and `b`, of two CPUs each."""
    with start_hosts(("a", "b")) as hosts:
        folder = hosts.folder / "slurm"
        (folder / "state").mkdir(parents=True)
        (folder / "slurm.conf").write_text(_CONFIG.format(folder=folder, local=hosts.local))
        # slurmd insists on a cgroup plugin. This one, unlike v2, touches nothing until it is used.
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (folder / "munge.key").write_bytes(os.urandom(128))
        hosts.env["SLURM_CONF"] = str(folder / "slurm.conf")
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}

        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "log", "pid", "seed")]
        hosts.start(
            "a", "munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files, **quiet
        )
        wait_until((folder / "munge.socket").exists, "munged")
        hosts.start("a", "slurmctld", "-D", **quiet)
        for node in hosts.names:
            hosts.start(node, "slurmd", "-D", **quiet)
        try:
            states = ("sinfo", "--noheader", "--format=%T")
            wait_until(lambda: hosts.run("a", *states).stdout.split() == ["idle"], "Slurm's nodes", 30)
        except TimeoutError as error:
            error.add_note("".join(log.read_text() for log in folder.glob("*.log")))
            raise
        yield Slurm(hosts)


def main() -> int:
    """Run one command on the first node of a fresh private Slurm."""
    parser = argparse.ArgumentParser(prog="python -m testbed.slurm", description=main.__doc__)
    parser.add_argument("command", nargs="+")
    args = parser.parse_args()
    if reason := missing():
        parser.error(reason)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    with start_slurm() as slurm:
        return subprocess.call(slurm.hosts.command("a", *args.command))


if __name__ == "__main__":
    sys.exit(main())
