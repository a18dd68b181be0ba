"""The `hvdtrain` command: pick a subcommand and import only that one."""

import importlib
import io
import os
import sys

from hvdtrain import __version__
from hvdtrain.cli.parser import suggestion
from hvdtrain.errors import HvdtrainError, InputError
from hvdtrain.masking import masked
from hvdtrain.recipes import RECIPES

COMMANDS = {
    "run": "distribute a Keras script without changing it: hvdtrain run -np 4 train.py",
    "kernel": "add a Jupyter kernel whose training is distributed: hvdtrain kernel install -np 4",
    "train": "train your own recipe: hvdtrain train my_module:recipe",
    "launch": "run a command on several hosts, and keep it going when one fails",
    "benchmark": "measure a model's throughput and scaling efficiency",
    "evaluate": "score a run's model on validation data",
    "predict": "name the class of each image in files or folders",
    "export": "write a SavedModel that includes the preprocessing",
    "report": "compare runs in a table and on an HTML page",
    "data": "check a data folder, or fetch CIFAR-10",
    "doctor": "check the hosts, MPI and the link between them",
    "build-horovod": "build Horovod for the TensorFlow and MPI installed here",
}


def main(argv: list[str] | None = None) -> int:
    # Under PYTHONUNBUFFERED, a line and its newline are written separately, and a launcher would put its rank
    # tag between them.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True, write_through=False)
    hook = sys.excepthook
    try:
        return _dispatch(sys.argv[1:] if argv is None else argv)
    except HvdtrainError as error:
        # A changed hook means that a script's job has begun. That hook reports the error once for all ranks.
        if sys.excepthook is not hook:
            raise
        print(masked(f"hvdtrain: error: {error}"), file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        if sys.excepthook is not hook:
            raise
        return 130
    except BrokenPipeError:
        # Python flushes stdout again on the way out, and would report the closed pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _dispatch(argv: list[str]) -> int:
    if not argv:
        return _refuse(f"name a command\n\n{_usage()}")
    if argv[0] in ("-h", "--help", "help", "--version"):
        print(f"hvdtrain {__version__}" if argv[0] == "--version" else _usage())
        return 0
    command = argv[0].lower().replace("_", "-")
    if command in RECIPES:
        command, argv = "train", ["train", command, *argv[1:]]
    if command not in COMMANDS:
        hint = suggestion(command, [*RECIPES, *COMMANDS])
        return _refuse(f"unknown command {argv[0]}{hint} (see `hvdtrain --help`)")
    return int(importlib.import_module(f"hvdtrain.cli.{command.replace('-', '_')}").main(argv[1:]))


def _refuse(message: str) -> int:
    from hvdtrain.cli.ranks import refuse

    return refuse(InputError(message))


def _usage() -> str:
    def table(rows: dict[str, str]) -> str:
        return "\n".join(f"  {name:<15}{summary}" for name, summary in rows.items())

    return (
        "usage: [horovodrun -np N | mpirun -np N] hvdtrain COMMAND [flags]\n\n"
        "Data-parallel training for TensorFlow and Keras 3, with compressed gradients.\n\n"
        f"recipes:\n{table(dict(RECIPES))}\n\nother commands:\n{table(COMMANDS)}\n\n"
        "`hvdtrain COMMAND --help` lists a command's flags."
    )
