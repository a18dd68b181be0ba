"""What one host has: software, devices and networks."""

import json
import os
import platform
import shutil
import socket
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

import hvdtrain
from hvdtrain.cluster import library, placement
from hvdtrain.cluster.network import Interface, list_interfaces
from hvdtrain.cluster.versions import installed
from hvdtrain.errors import InputError

_PACKAGES = ("tensorflow", "keras", "numpy", "numba", "mpi4py", "horovod")
PROBE_SECONDS = 180
_EXCLUDED = "OMPI_MCA_btl_tcp_if_exclude"


@dataclass(frozen=True)
class Stack:
    """What `probe.py` found.

    `gpus` is None if TensorFlow did not load, and `horovod_nccl` if Horovod did not.
    """

    gpus: list[str] | None = None
    horovod_nccl: bool | None = None
    error: str = ""
    #: Whether a convolution and a function compiled by XLA ran on the default device.
    computes: bool = True
    #: On a host with GPUs, why the nccl engine's library does not load.
    nccl_problem: str = ""


@dataclass(frozen=True)
class Host:
    name: str
    python: str
    versions: dict[str, str]
    mpi: str | None
    mpirun: str | None
    mpirun_version: str | None
    horovodrun: str | None
    cpus: int
    interfaces: list[Interface]
    expects_gpus: bool
    stack: Stack | None
    #: The usable physical cores, not counting hyperthreads.
    cores: int = 1


def examine_host(*, with_tensorflow: bool) -> Host:
    try:
        mpi = library.describe()
    except InputError:
        mpi = None
    mpirun = shutil.which("mpirun")
    return Host(
        name=socket.gethostname(),
        python=sys.executable,
        versions={
            "hvdtrain": hvdtrain.__version__,
            "python": platform.python_version(),
            **{package: installed(package) for package in _PACKAGES},
        },
        mpi=mpi,
        mpirun=mpirun,
        mpirun_version=_launcher_version(mpirun) if mpirun else None,
        horovodrun=shutil.which("horovodrun"),
        cores=min(psutil.cpu_count(logical=False) or 1, len(placement.usable_cpus())),
        cpus=os.cpu_count() or 1,
        interfaces=list_interfaces(),
        expects_gpus=placement.scheduler_gave_gpus() or placement.host_has_gpus(),
        stack=_probe() if with_tensorflow else None,
    )


def _output(command: list[str], seconds: float) -> tuple[str, str]:
    """Return a command's standard output, and why it failed if it did."""
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=seconds
        )
    except subprocess.TimeoutExpired:
        return "", f"no answer in {seconds:g} s"
    except OSError as error:
        return "", str(error)
    last_line = done.stderr.strip().splitlines()[-1:] or [f"exit status {done.returncode}"]
    return done.stdout, last_line[0] if done.returncode else ""


def _launcher_version(mpirun: str) -> str | None:
    """Return the name and version in the form of `library.describe`, for the two MPIs that we know."""
    words = _output([mpirun, "--version"], 10)[0].split()
    if "(Open" in words or "(OpenRTE)" in words:
        return f"Open MPI {next(word for word in words if word[0].isdigit())}"
    if "HYDRA" in words and "Version:" in words:
        return f"MPICH {words[words.index('Version:') + 1]}"
    return None


def _probe() -> Stack:
    output, error = _output([sys.executable, "-P", str(Path(__file__).with_name("probe.py"))], PROBE_SECONDS)
    answers = [json.loads(line) for line in output.splitlines() if line.startswith('{"')]
    return Stack(**{key: value for answer in answers for key, value in answer.items()}, error=error)


def avoid_bridges() -> Callable[[], object]:
    """Keep Open MPI off container bridges, where the doctor would hang as a training run does.

    Call the returned function once MPI has started. It removes the setting, which the doctor would otherwise
    mistake for the user's own.
    """
    bridges = [interface.name for interface in list_interfaces() if interface.is_bridge]
    if not bridges or any(f"OMPI_MCA_btl_tcp_if_{each}" in os.environ for each in ("include", "exclude")):
        return lambda: None
    # Open MPI refuses to have both an exclude list and an include list, and a site's file may set one.
    settings, _ = _output(["ompi_info", "--param", "btl", "tcp", "--level", "9", "--parsable"], 10)
    sources = [line for line in settings.splitlines() if ":btl_tcp_if_" in line and ":source:" in line]
    if all(line.endswith(":default") for line in sources):
        os.environ[_EXCLUDED] = ",".join(["127.0.0.0/8", *bridges])
    return lambda: os.environ.pop(_EXCLUDED, None)
