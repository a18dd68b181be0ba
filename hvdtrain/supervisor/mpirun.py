"""Build mpirun's command line for one launch, start it, and end it."""

import contextlib
import itertools
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict

import psutil

from hvdtrain.cluster import supervised
from hvdtrain.doctor.advice import mpirun_flags, open_mpi_setting
from hvdtrain.doctor.facts import Host
from hvdtrain.errors import InputError
from hvdtrain.supervisor import variables
from hvdtrain.supervisor.environment import names_to_pass

#: The names under which Open MPI 4, Open MPI 5 and MPICH take the program that stands in for ssh.
_SHELL_SETTINGS = (
    *("plm_rsh_agent", "orte_rsh_agent", "pls_rsh_agent", "plm_ssh_agent"),
    *("-launcher-exec", "-bootstrap-exec"),
)


def search_path() -> str:
    """Return a PATH on which this Python environment comes first, whether or not it is activated."""
    return os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])


def remote_shell(flags: Sequence[str]) -> list[str]:
    """The command by which mpirun reaches another host, up to the host's name. By default that is ssh.

    Open MPI takes the first program that exists from a list such as `ssh -p 2222 : rsh`.
    """
    listed = _setting(flags, _SHELL_SETTINGS) or os.environ.get("HYDRA_LAUNCHER_EXEC", "")
    choices = [each.split() for each in listed.split(":") if each.strip()] or [["ssh"]]
    for name, *own_flags in choices:
        if program := shutil.which(name, path=search_path()):
            quietly = ["-T", "-o", "BatchMode=yes"] if os.path.basename(name) == "ssh" else []
            more = shlex.split(_setting(flags, ("plm_rsh_args", "plm_ssh_args")))
            return [program, *quietly, *own_flags, *more]
    raise InputError(f"{choices[0][0]}, by which mpirun reaches the other hosts, is not a program on PATH")


def _setting(flags: Sequence[str], names: Sequence[str]) -> str:
    """Look up a setting in mpirun's flags, and then in Open MPI's variables and files."""
    given = [value for name, value in itertools.pairwise(flags) if name in names]
    return next(filter(None, [*given, *map(open_mpi_setting, names)]), "")


def usual_slots(host: Host) -> int:
    """Return the number of ranks that mpirun gives a host which a hostfile lists with no number."""
    return host.cores if _is_open_mpi([host]) else 1


def command_line(
    mpirun: str, slots: Mapping[str, int], hosts: Sequence[Host], flags: Sequence[str]
) -> list[str]:
    listed = ",".join(f"{name}:{count}" for name, count in slots.items())
    line = [mpirun, "-np", str(sum(slots.values())), "-H" if _is_open_mpi(hosts) else "-hosts", listed]
    own = mpirun_flags(hosts)
    if "btl_tcp_if_exclude" in flags:
        own.pop("btl_tcp_if_include", None)
    # mpirun refuses an option that is given twice, so leave out ours where the user has given it.
    return [*line, *(word for name, words in own.items() if name not in flags for word in words), *flags]


def variables_for_agents(line: Sequence[str], hosts: Sequence[Host]) -> dict[str, str]:
    """Return the variables that the agents can pass to the ranks in mpirun's place.

    With MPICH that would hide nothing, as its mpirun sends its whole environment to every host.
    """
    names = _unset_names(os.environ, line) if _is_open_mpi(hosts) else []
    return {name: os.environ[name] for name in names if name not in variables.SEARCH_PATHS}


def start(
    line: list[str],
    hosts: Sequence[Host],
    command: Sequence[str],
    supervision: supervised.Supervision,
    stdin: int = subprocess.DEVNULL,
    from_agents: Collection[str] = (),
) -> psutil.Popen:
    """`from_agents` names the variables that the agents hold for the ranks."""
    environment = os.environ | {"PATH": search_path()}
    environment.pop(supervised.VARIABLE, None)
    # An agent kills every process that has this variable. Pass it in a flag, so that the ranks get it and
    # mpirun itself does not.
    mark = supervised.VARIABLE, json.dumps(asdict(supervision))
    is_open_mpi = _is_open_mpi(hosts)
    marking = ["-x", "=".join(mark)] if is_open_mpi else ["-genv", *mark]
    rest = {name: value for name, value in environment.items() if name not in from_agents}
    command = variables.taking_them(command) if from_agents else command
    words = [*line, *marking, *passing_flags(rest, line, is_open_mpi=is_open_mpi), *command]
    return psutil.Popen(words, env=environment, stdin=stdin, start_new_session=True)


def passing_flags(environment: Mapping[str, str], line: Sequence[str], *, is_open_mpi: bool) -> list[str]:
    """Return the flags that pass these variables to the ranks, except those that `line` already sets.

    The flags hold only names, because any user can read a command line. mpirun sends the values itself.
    """
    names = _unset_names(environment, line)
    if is_open_mpi:
        return [word for name in names for word in ("-x", name)]
    # By default, MPICH would pass on every variable, including those that are particular to this host.
    has_own_list = any(re.fullmatch(r"--?g?env(all|none|list)", word) for word in line)
    return [] if has_own_list else ["-genvlist", ",".join(names)]


def _unset_names(environment: Mapping[str, str], line: Sequence[str]) -> list[str]:
    """Return the names of the variables that the ranks are to get, and that `line` does not set."""
    setters = ("-x", "--x", "-genv", "-env")
    given = {word.partition("=")[0] for flag, word in itertools.pairwise(line) if flag in setters}
    return [name for name in names_to_pass(environment) if name not in given]


def end(process: psutil.Popen) -> None:
    """End mpirun and its whole session. Its ssh to an unreachable host would wait until TCP gives up."""
    if process.poll() is None:
        process.terminate()
        with contextlib.suppress(psutil.TimeoutExpired):
            process.wait(2)
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            if os.getsid(pid) == process.pid:
                os.kill(pid, signal.SIGKILL)
    process.wait()


def _is_open_mpi(hosts: Sequence[Host]) -> bool:
    return str(hosts[0].mpi).startswith("Open MPI")
