"""Which of the launching host's environment variables go to the ranks on other hosts.

A script may read any variable, so no list of names could be complete. All of them travel, except for those
that describe the launching host or the login on it.
"""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase

_PARTICULAR_TO_A_HOST = (
    # The login and its shell.
    *("HOME", "USER", "LOGNAME", "MAIL", "SHELL", "SHLVL", "PWD", "OLDPWD", "_", "HOST", "HOSTNAME"),
    # Folders, sockets and tickets that exist only there.
    *("TMPDIR", "TMP", "TEMP", "XDG_RUNTIME_DIR", "XDG_SESSION_*", "DBUS_*", "SSH_*", "KRB5CCNAME"),
    *("DISPLAY", "WAYLAND_DISPLAY", "XAUTHORITY", "TMUX", "TMUX_PANE", "STY", "CUDA_MPS_*_DIRECTORY"),
    *("WANDB_SERVICE", "_WANDB_SERVICE"),
    # What a container's runtime or a scheduler has given to that host.
    *("NVIDIA_VISIBLE_DEVICES", "AWS_CONTAINER_*", "SLURM_*", "SLURMD_*", "PBS_*", "LSB_*", "SGE_*"),
    # A process's place in an MPI job. Open MPI passes on its own settings by itself.
    *("OMPI_*", "PRTE_*", "PMIX_*", "PMI_*"),
)
_GPU_LISTS = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
_SCHEDULER_MARKS = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "SGE_TASK_ID")
_LOOPBACK_ADDRESS = re.compile(r"(\w+://)?(.*@)?(localhost|127\.[\d.]+|\[::1\])(:\d+)?/?", re.IGNORECASE)


def names_to_pass(env: Mapping[str, str]) -> list[str]:
    """Return the names of the variables that mean the same on every host."""
    kept = local_gpu_lists(env)
    return [name for name in sorted(env) if name not in kept and _means_the_same_elsewhere(name, env[name])]


def local_gpu_lists(env: Mapping[str, str]) -> list[str]:
    """Return the variables that choose GPUs on this host only: by UUID, or as a scheduler allocated them."""
    is_scheduled = any(mark in env for mark in _SCHEDULER_MARKS)
    choosing = [name for name in _GPU_LISTS if env.get(name, "") not in ("", "-1")]
    return [name for name in choosing if is_scheduled or not re.fullmatch(r"[-\d,\s]+", env[name])]


def _means_the_same_elsewhere(name: str, value: str) -> bool:
    # mpirun would misread a name with special characters. Most such variables are exported shell functions.
    if not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):
        return False
    if name.lower().endswith("_proxy") and name.lower() != "no_proxy" and _LOOPBACK_ADDRESS.fullmatch(value):
        return False
    return not any(fnmatchcase(name, pattern) for pattern in _PARTICULAR_TO_A_HOST)
