"""What a script prints appears once."""

import io
import os
import sys
from contextlib import ExitStack
from typing import TextIO

from hvdtrain.cluster import World


class _OwnMessagesOnly(io.TextIOWrapper):
    """Drops warnings and progress bars, and lets hvdtrain's report of this rank's error through."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__(open(os.devnull, "wb"), errors="replace")  # noqa: SIM115
        self._stream = stream

    def write(self, text: str) -> int:
        if text.startswith("hvdtrain: "):
            self._stream.write(text.rstrip("\n") + "\n")
            self._stream.flush()
        return len(text)


def print_once(undo: ExitStack, world: World) -> None:
    if world.is_chief:
        return
    # By its descriptor, so that C code and child processes are silent too.
    sys.stdout.flush()
    undo.callback(os.dup2, os.dup(1), 1)
    undo.callback(sys.stdout.flush)
    with open(os.devnull, "w") as nothing:
        os.dup2(nothing.fileno(), 1)
    undo.callback(setattr, sys, "stderr", sys.stderr)
    sys.stderr = _OwnMessagesOnly(sys.stderr)
