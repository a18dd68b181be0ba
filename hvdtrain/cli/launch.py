"""`hvdtrain launch`: its flags."""

import argparse
import os
import shlex
import shutil
from collections import Counter
from pathlib import Path

from hvdtrain.checkpoint.files import check_writable
from hvdtrain.cli.parser import Parser, typed
from hvdtrain.cluster.launcher import find_launch
from hvdtrain.errors import InputError
from hvdtrain.reporting import logs
from hvdtrain.supervisor.host_list import parse_hosts, read_hostfile
from hvdtrain.supervisor.mpirun import search_path
from hvdtrain.supervisor.supervise import Job, Supervisor
from hvdtrain.trainer import values


def main(argv: list[str]) -> int:
    job = parse_job(argv)
    logs.to_console(0)
    return Supervisor(job).run()


def parse_job(argv: list[str]) -> Job:
    parser = Parser(
        prog="hvdtrain launch",
        usage="%(prog)s -H HOST:N,... [flags] -- COMMAND...",
        description="Run a command under mpirun, and after a failure again, on the hosts that still answer.",
    )
    add_flags(parser, required=True)
    end = argv.index("--") if "--" in argv else len(argv)
    if not (command := argv[end + 1 :]) and not {"-h", "--help"} & set(argv):
        parser.error("give the command after --, as in: hvdtrain launch -H a:4,b:4 -- hvdtrain resnet")
    flags = parser.parse_args(argv[:end])
    slots = read_slots(flags)
    return make_job(parser, flags, slots, command)


def add_flags(parser: Parser, *, required: bool) -> None:
    listing = parser.add_mutually_exclusive_group(required=required)
    listing.add_argument("-H", "--hosts", metavar="HOST:N,...", help="the hosts, with the ranks for each")
    listing.add_argument("--hostfile", metavar="FILE", help="the same, with a line for each host")
    for name, parse, default, metavar, text in (
        ("min-hosts", values.integer(1), "1", "N", "give up when fewer hosts answer"),
        ("max-restarts", values.integer(0), "100", "N", "give up after more failures than this"),
        ("host-timeout", values.duration, "30", "TIME", "a host that is silent for this long is lost"),
        ("cool-down", values.duration, "1m", "TIME", "the wait before a lost host may return; it doubles"),
        (
            "events",
            values.path,
            "hvdtrain-launch.jsonl",
            "FILE",
            "append launches and failures as JSON lines",
        ),
    ):
        text += " (default: %(default)s)"
        parser.add_argument(f"--{name}", type=typed(parse), default=default, metavar=metavar, help=text)
    parser.add_argument(
        "--mpi-args",
        type=typed(shlex.split),
        default=[],
        metavar="TEXT",
        help='as in --mpi-args="-x MY_VARIABLE"',
    )


def read_slots(flags: argparse.Namespace) -> Counter[str]:
    return read_hostfile(flags.hostfile) if flags.hosts is None else parse_hosts(flags.hosts)


def make_job(parser: Parser, flags: argparse.Namespace, slots: Counter[str], command: list[str]) -> Job:
    if (outer := find_launch()) and outer.size != 1:
        raise InputError(f"{parser.prog} starts the ranks itself: run it once, not under {outer.launcher}")
    if len(slots) < flags.min_hosts:
        raise InputError(
            f"{flags.hostfile or '-H'} lists {len(slots)} hosts, and --min-hosts is {flags.min_hosts}"
        )
    if flags.host_timeout < 3:
        parser.error("--host-timeout must be 3 s or more")
    program, mpirun = (_find(name) for name in (command[0], "mpirun"))
    if set(slots) - {"localhost", os.uname().nodename}:
        _find("ssh")
    check_writable({"--events": flags.events})
    Path(flags.events).parent.mkdir(parents=True, exist_ok=True)
    return Job(
        slots=slots,
        command=[program, *command[1:]],
        mpirun=mpirun,
        mpi_flags=flags.mpi_args,
        events=Path(flags.events),
        **{name: getattr(flags, name) for name in ("min_hosts", "max_restarts", "host_timeout", "cool_down")},
    )


def _find(program: str) -> str:
    if not (path := shutil.which(program, path=search_path())):
        raise InputError(f"{program} is not a program on PATH")
    # Open MPI takes its prefix from this path, and finds none in /bin, which links to /usr/bin.
    return (
        os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
        if program == "mpirun"
        else os.path.abspath(path)
    )
