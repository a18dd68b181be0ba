"""`hvdtrain run SCRIPT`: its flags. It launches the ranks, or is one of them."""

import argparse
import logging
import os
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
from hvdtrain.runner.script import run_script
from hvdtrain.runner.target import Target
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
    "sync_batch_norm": "take batch-norm statistics over the whole batch, as by default",
    "seed": "for Python, NumPy, TensorFlow and Keras, until the script sets its own (default: none, but a "
    "random one with --output-dir)",
    "output_dir": "the run folder; a run found there is resumed",
}


_SCALE_UP = switch("give each rank whole batches in turn, and scale the learning rate to suit")


def main(argv: list[str]) -> int:
    try:
        parser, flags, chosen = _parse(argv)
    except HvdtrainError as error:
        return refuse(error)
    if flags.np or flags.hosts or flags.hostfile:
        return _launch(parser, flags, chosen)
    # A set's order must be the same in a rerun, and on all ranks after hvd.init().
    # Python reads this only as it starts.
    if not os.environ.get("PYTHONHASHSEED", "").isdigit():
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONHASHSEED": "0"})
    return run_script(flags.target, chosen)


def _parse(argv: list[str]) -> tuple[Parser, argparse.Namespace, dict[str, Any]]:
    parser = Parser(
        prog="hvdtrain run",
        usage="%(prog)s [-np N | -H HOST:N,...] [flags] (SCRIPT | COMMAND | -m MODULE) [ARGS...]",
        description="Run a Keras script, with every fit, evaluate and predict shared among the ranks.",
    )
    parser.add_argument("-np", type=typed(values.integer(1, 2**16)), metavar="N", help="launch so many ranks")
    launch.add_flags(parser, required=False)

    shared = {name: {**DECLARED[name], "help": _HELP.get(name, DECLARED[name]["help"])} for name in _SETTINGS}
    parser.add_settings(shared | {"scale_up": _SCALE_UP.metadata}, {})
    parser.add_argument(
        "-m", nargs=argparse.REMAINDER, metavar="MODULE", help="run a module, as python -m does"
    )
    parser.add_argument("rest", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS...]")
    flags = parser.parse_args(argv)
    rest = argv[len(argv) - len([*(flags.m or ()), *flags.rest]) :]  # as they were typed
    if not (rest := rest[rest[:1] == ["--"] :]):
        parser.error("name the script, as in: hvdtrain run -np 4 train.py")
    flags.target = Target(rest[0], rest[1:], is_module=flags.m is not None)
    if flags.np or flags.hosts or flags.hostfile or not find_launch():  # Among ranks, only rank 0 needs it.
        flags.target.check()
    chosen = given(flags, _SETTINGS)

    for name in ("restart", "checkpoint_every"):
        if chosen.get(name) and "output_dir" not in chosen:
            raise InputError(f"{flag(name)} needs an --output-dir")
    validate_flags(Settings(**chosen), chosen)
    if (chosen := given(flags, (*_SETTINGS, "scale_up"))).get("scale_up") and chosen.get("balance"):
        raise InputError("--balance cuts a batch that all ranks hold, so it cannot go with --scale-up")
    return parser, flags, chosen


def _launch(parser: Parser, flags: argparse.Namespace, chosen: dict[str, Any]) -> int:
    slots = launch.read_slots(flags) if flags.hosts or flags.hostfile else Counter(localhost=flags.np)
    if flags.np and (open_ended := [name for name, count in slots.items() if not count]):
        slots.update(dict.fromkeys(open_ended, max(1, -(-(flags.np - slots.total()) // len(open_ended)))))
    if flags.np and flags.np > slots.total():
        raise InputError(f"-np is {flags.np}, and the hosts have {slots.total()} slots")
    slots = Counter(list(slots.elements())[: flags.np]) if flags.np else slots
    if "events" not in flags:  # The working folder gets no file that the script would not leave.
        is_local = (folder := chosen.get("output_dir", "")) and not cloud.is_remote(folder)
        flags.events = os.path.join(folder, "launches.jsonl") if is_local else os.devnull
    words = [
        flag(name if value else f"no_{name}") if isinstance(value, bool) else f"{flag(name)}={value}"
        for name, value in chosen.items()
    ]
    command = [sys.executable, "-P", "-m", "hvdtrain", "run", *words, *flags.target.words]
    job = replace(launch.make_job(parser, flags, slots, command), is_script=True)
    logs.to_console(0)
    logging.getLogger("hvdtrain").setLevel(logging.WARNING)  # The standard output is the script's.
    return Supervisor(job).run()
