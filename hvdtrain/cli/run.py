"""`hvdtrain run SCRIPT`. With -np or a list of hosts it launches the ranks, and otherwise it is a rank."""

import argparse
import logging
import os
import socket
import sys
from collections import Counter
from dataclasses import replace
from typing import Any

from hvdtrain.checkpoint import cloud
from hvdtrain.cli import launch
from hvdtrain.cli.parser import Parser, given, typed
from hvdtrain.cli.ranks import refuse
from hvdtrain.cluster.launcher import find_launch
from hvdtrain.errors import HvdtrainError, InputError
from hvdtrain.reporting import logs
from hvdtrain.runner.kernel import Kernel
from hvdtrain.runner.notebook import Notebook
from hvdtrain.runner.script import run_script
from hvdtrain.runner.target import Code, Target
from hvdtrain.supervisor.host_list import is_local
from hvdtrain.supervisor.supervise import Supervisor
from hvdtrain.trainer import values
from hvdtrain.trainer.settings import (
    DECLARED,
    STRATEGY_OPTIONS,
    Settings,
    flag,
    switch,
    validate_flags,
)

_SETTINGS = (
    *("compression", "quantization_bits", "engine", "strategy", *STRATEGY_OPTIONS, "stall_timeout"),
    *("balance", "sync_batch_norm", "seed", "output_dir", "restart", "checkpoint_every", "keep_checkpoints"),
)
_HELP = {
    "sync_batch_norm": "compute batch-norm statistics over the whole batch (the default)",
    "seed": "the random seed for Python, NumPy, TensorFlow and Keras, until the script sets its own "
    "(default: none, or a random one with --output-dir)",
    "output_dir": "the run folder; a run found there is resumed",
}


_SCALE_UP = switch("give each rank whole batches, and scale the learning rate to the larger global batch")
#: Python's own flags, which go to each rank's interpreter: those that stand alone, and those with a value.
_PYTHON_SWITCHES, _PYTHON_OPTIONS = ("-u", "-B", "-O", "-b", "-s", "-E"), ("-W", "-X")


def main(argv: list[str]) -> int:
    try:
        parser, flags, chosen = _parse(argv)
    except HvdtrainError as error:
        return refuse(error)
    if launches(flags):
        return _launch(parser, flags, chosen)
    # The order of a set of strings depends on PYTHONHASHSEED, and must be the same in a rerun, and on all
    # ranks after hvd.init(). Python reads that variable and its own flags only at start-up, so restart it.
    hash_seed = {} if os.environ.get("PYTHONHASHSEED", "").isdigit() else {"PYTHONHASHSEED": "0"}
    if hash_seed or flags.python:
        command = _command_of_a_rank(flags, chosen) if flags.python else sys.orig_argv
        os.execve(sys.executable, command, os.environ | hash_seed)
    return run_script(flags.target, chosen)


def add_flags(parser: Parser) -> None:
    """Add the flags that `hvdtrain kernel` has too, which are all but those that say what to run."""
    parser.add_argument(
        "-np", type=typed(values.integer(1, 2**16)), metavar="N", help="the number of ranks to launch"
    )
    launch.add_flags(parser, required=False)
    shared = {name: {**DECLARED[name], "help": _HELP.get(name, DECLARED[name]["help"])} for name in _SETTINGS}
    parser.add_settings(shared | {"scale_up": _SCALE_UP.metadata}, {})
    hidden: dict[str, Any] = {"dest": "python", "default": [], "help": argparse.SUPPRESS}
    for name in _PYTHON_SWITCHES:
        parser.add_argument(name, action="append_const", const=name, **hidden)
    for name in _PYTHON_OPTIONS:
        parser.add_argument(name, action="append", type=name.__add__, **hidden)
    parser.epilog = f"Python's own flags {', '.join((*_PYTHON_SWITCHES, *_PYTHON_OPTIONS))} work too."


def launches(flags: argparse.Namespace) -> bool:
    return bool(flags.np or flags.hosts or flags.hostfile)


def read_settings(flags: argparse.Namespace) -> dict[str, Any]:
    """Return the settings that the user has chosen, once they have been checked."""
    chosen = given(flags, _SETTINGS)
    for name in ("restart", "checkpoint_every"):
        if chosen.get(name) and "output_dir" not in chosen:
            raise InputError(f"{flag(name)} needs an --output-dir")
    validate_flags(Settings(**chosen), chosen)
    if (chosen := given(flags, (*_SETTINGS, "scale_up"))).get("scale_up") and chosen.get("balance"):
        raise InputError("--balance cuts a batch that all ranks hold, so it cannot go with --scale-up")
    return chosen


def read_slots(flags: argparse.Namespace, *, is_kernel: bool) -> Counter[str]:
    """Return the number of ranks on each host, with rank 0's host first."""
    slots = launch.read_slots(flags) if flags.hosts or flags.hostfile else Counter(localhost=flags.np)
    if is_kernel:
        if not any(map(is_local, slots)):
            raise InputError(
                f"a kernel's cells run on Jupyter's host, so {flags.hostfile or '-H'} must list it, "
                f"as localhost or {socket.gethostname()}"
            )
        slots = Counter({name: slots[name] for name in sorted(slots, key=is_local, reverse=True)})
    if flags.np and (open_ended := [name for name, count in slots.items() if not count]):
        slots.update(dict.fromkeys(open_ended, max(1, -(-(flags.np - slots.total()) // len(open_ended)))))
    if flags.np and flags.np > slots.total():
        raise InputError(f"-np is {flags.np}, and the hosts have {slots.total()} slots")
    return Counter(list(slots.elements())[: flags.np]) if flags.np else slots


def _parse(argv: list[str]) -> tuple[Parser, argparse.Namespace, dict[str, Any]]:
    parser = Parser(
        prog="hvdtrain run",
        usage="%(prog)s [-np N | -H HOST:N,...] [flags] (SCRIPT | NOTEBOOK | COMMAND | -m MODULE | -c CODE) "
        "[ARGS...]",
        description="Run a Keras script, with every fit, evaluate and predict shared among the ranks.",
    )
    parser.add_argument("-m", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    parser.add_argument("-c", nargs=argparse.REMAINDER, help="run a line of code, as python -c does")
    parser.add_argument(Kernel.FLAG, nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.add_argument("rest", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS...]")
    add_flags(parser)
    flags = parser.parse_args(argv)
    count = len([*(flags.m or flags.c or flags.kernel or ()), *flags.rest])
    # Take the script's arguments from `argv`, because the parser has rewritten the underscores in flags.
    rest = argv[len(argv) - count :]
    if not (rest := rest[rest[:1] == ["--"] :]):
        parser.error("name the script, as in: hvdtrain run -np 4 train.py")
    flags.target = _target(flags, rest[0], rest[1:])
    # Under a launcher, only rank 0 needs the script, and it checks for it once MPI has started.
    if launches(flags) or not find_launch():
        flags.target.check()
    return parser, flags, read_settings(flags)


def _target(flags: argparse.Namespace, name: str, arguments: list[str]) -> Target:
    if flags.m is not None:
        return Target(name, arguments, is_module=True)
    if flags.c is not None:
        return Code(name, arguments)
    if flags.kernel is not None:
        return Kernel(name, arguments)
    return Notebook(name, arguments) if name.lower().endswith(".ipynb") else Target(name, arguments)


def _command_of_a_rank(flags: argparse.Namespace, chosen: dict[str, Any]) -> list[str]:
    words = [
        flag(name if value else f"no_{name}") if isinstance(value, bool) else f"{flag(name)}={value}"
        for name, value in chosen.items()
    ]
    return [sys.executable, *flags.python, "-P", "-m", "hvdtrain", "run", *words, *flags.target.words]


def _launch(parser: Parser, flags: argparse.Namespace, chosen: dict[str, Any]) -> int:
    is_kernel = isinstance(flags.target, Kernel)
    slots = read_slots(flags, is_kernel=is_kernel)
    # Put the log of launches in the run folder or nowhere, so that the working folder gets no extra file.
    if "events" not in flags:
        is_here = (folder := chosen.get("output_dir", "")) and not cloud.is_remote(folder)
        flags.events = os.path.join(folder, "launches.jsonl") if is_here else os.devnull
    job = launch.make_job(parser, flags, slots, _command_of_a_rank(flags, chosen))
    logs.to_console(0)
    logging.getLogger("hvdtrain").setLevel(logging.WARNING)  # Leave the standard output to the script.
    return Supervisor(replace(job, is_script=True, is_kernel=is_kernel)).run()
