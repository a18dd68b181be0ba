"""`hvdtrain launch`: parse and check its flags, and start the supervisor."""

import argparse
import os
import shutil
from collections import Counter
from pathlib import Path

from hvdtrain.checkpoint.files import check_writable
from hvdtrain.cli.parser import Parser, options_from
from hvdtrain.cluster.launcher import find_launch
from hvdtrain.errors import InputError
from hvdtrain.reporting import logs
from hvdtrain.supervisor.host_list import is_local, parse_hosts, read_hostfile
from hvdtrain.supervisor.mpirun import remote_shell, search_path
from hvdtrain.supervisor.supervise import Job, LaunchOptions, Supervisor


def main(argv: list[str]) -> int:
    job = parse_job(argv)
    logs.to_console(0)
    return Supervisor(job).run()


def parse_job(argv: list[str]) -> Job:
    parser = Parser(
        prog="hvdtrain launch",
        usage="%(prog)s -H HOST:N,... [flags] -- COMMAND...",
        description="Run a command under mpirun. After a failure, rerun it on the hosts that still answer.",
    )
    add_flags(parser, required=True)
    end = argv.index("--") if "--" in argv else len(argv)
    if not (command := argv[end + 1 :]) and not {"-h", "--help"} & set(argv):
        parser.error("give the command after --, as in: hvdtrain launch -H a:4,b:4 -- hvdtrain resnet")
    flags = parser.parse_args(argv[:end])
    return make_job(parser, flags, read_slots(flags), command)


def add_flags(parser: Parser, *, required: bool) -> None:
    listing = parser.add_mutually_exclusive_group(required=required)
    listing.add_argument(
        "-H", "--hosts", metavar="HOST:N,...", help="the hosts, and the number of ranks on each"
    )
    listing.add_argument("--hostfile", metavar="FILE", help="read the hosts from a file, one on each line")
    parser.add_options(LaunchOptions)


def read_slots(flags: argparse.Namespace) -> Counter[str]:
    return read_hostfile(flags.hostfile) if flags.hosts is None else parse_hosts(flags.hosts)


def make_job(parser: Parser, flags: argparse.Namespace, slots: Counter[str], command: list[str]) -> Job:
    options = options_from(flags, LaunchOptions)
    if (outer := find_launch()) and outer.size != 1:
        raise InputError(f"{parser.prog} starts the ranks itself: run it once, not under {outer.launcher}")
    if len(slots) < options.min_hosts:
        source = flags.hostfile or "-H"
        raise InputError(f"{source} lists {len(slots)} hosts, and --min-hosts is {options.min_hosts}")
    if options.host_timeout < 3:
        parser.error("--host-timeout must be 3 s or more")
    program, mpirun = _find(command[0]), _find("mpirun")
    shell = [] if all(map(is_local, slots)) else remote_shell(options.mpi_args)
    check_writable({"--events": options.events})
    Path(options.events).parent.mkdir(parents=True, exist_ok=True)
    # Open MPI derives its installation prefix from this path. That fails for /bin/mpirun, so resolve the link
    # from /bin to /usr/bin.
    mpirun = mpirun.parent.resolve() / mpirun.name
    command = [str(program), *command[1:]]
    return Job(slots=slots, command=command, mpirun=str(mpirun), remote_shell=shell, **vars(options))


def _find(program: str) -> Path:
    if not (path := shutil.which(program, path=search_path())):
        raise InputError(f"{program} is not a program on PATH")
    return Path(os.path.abspath(path))
