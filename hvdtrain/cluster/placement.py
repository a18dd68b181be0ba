"""Share a host's GPUs and cores among its ranks."""

import contextlib
import ctypes
import math
import os
from collections import Counter
from collections.abc import Mapping, Sequence, Set
from pathlib import Path

from hvdtrain.cluster.launcher import find_launch
from hvdtrain.cluster.world import World


def assign_gpus(visible: Sequence[Sequence[str]]) -> list[int | None]:
    """Given the identities of the GPUs that each rank of a host sees, return the index that each takes."""
    load: Counter[str] = Counter()
    choices: list[int | None] = [None] * len(visible)
    for rank in sorted(range(len(visible)), key=lambda rank: len(visible[rank])):
        if visible[rank]:
            gpu = min(visible[rank], key=load.__getitem__)
            load[gpu] += 1
            choices[rank] = visible[rank].index(gpu)
    return choices


def gpu_identities(count: int) -> list[str]:
    """Identify the visible GPUs by UUID. Indices would not do: under Slurm, each rank's GPU may be 0."""
    if count == 0:
        return []
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:  # Another vendor's GPU.
        listed = os.environ.get("ROCR_VISIBLE_DEVICES", "").split(",")
        return listed if len(listed) == count else [str(index) for index in range(count)]
    identities = []
    for index in range(count):
        device, uuid = ctypes.c_int(), ctypes.create_string_buffer(16)
        # Only the _v2 function tells the MIG slices of one card apart.
        failed = driver.cuDeviceGet(ctypes.byref(device), index) or driver.cuDeviceGetUuid_v2(uuid, device)
        identities.append(str(index) if failed else uuid.raw.hex())
    return identities


def scheduler_gave_gpus(env: Mapping[str, str] = os.environ) -> bool:
    """Whether Slurm allocated GPUs on this host, and the user has not hidden them on purpose."""
    if env.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    listed = env.get("SLURM_JOB_GPUS") or env.get("SLURM_STEP_GPUS")
    return bool(listed) or env.get("SLURM_GPUS_ON_NODE", "0") != "0"


def host_has_gpus(env: Mapping[str, str] = os.environ) -> bool:
    """Whether the host has an NVIDIA GPU that neither the user nor a scheduler has withheld."""
    withheld = env.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or "SLURM_JOB_ID" in env
    return not withheld and any(Path("/dev").glob("nvidia[0-9]*"))


def share_cores(world: World) -> int:
    """Return this rank's thread count, and warn of ranks that mpirun has pinned. Collective."""
    own = usable_cpus()
    masks = world.allgather_on_host(own)
    launch = find_launch()
    by_mpirun = launch is not None and launch.by_open_mpi
    world.warn(
        by_mpirun and is_pinned(own, masks, usable_cpus(os.getppid())),
        "mpirun has pinned %s to one core each, and leaves the other cores idle. Add `--bind-to none`.",
    )
    chosen = int(os.environ.get("TF_NUM_INTRAOP_THREADS") or 0)
    return chosen or fair_threads(own, masks, cpu_quota())


def usable_cpus(pid: int = 0) -> frozenset[int]:
    if hasattr(os, "sched_getaffinity"):
        return frozenset(os.sched_getaffinity(pid))
    return frozenset(range(os.cpu_count() or 1))


def cpu_quota() -> float:
    """Return how many CPUs' worth of time a container may use, which its affinity mask does not show."""
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return int(quota) / int(period)
    return math.inf


def fair_threads(own: Set[int], masks: Sequence[Set[int]], quota: float = math.inf) -> int:
    """Return this rank's share of its CPUs, given the masks of all ranks on the host, its own included."""
    share = sum(1 / sum(cpu in mask for mask in masks) for cpu in own)
    return max(1, int(min(share, quota / len(masks)) + 1e-6))


def is_pinned(own: Set[int], masks: Sequence[Set[int]], offered: Set[int]) -> bool:
    """Whether this rank has one core (up to two hyperthreads) while half or more of `offered` is idle."""
    return len(own) <= 2 and 2 * len(set().union(*masks)) <= len(offered)
