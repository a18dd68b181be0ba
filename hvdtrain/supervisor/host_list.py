"""Read `-H a:4,b:4` and hostfiles."""

import re
import socket
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from hvdtrain.errors import InputError

_MOST_BYTES, _MOST_SLOTS = 2**20, 1024
#: A name cannot begin with a dash, which ssh would take for a flag.
_ENTRY = re.compile(
    r"((?:\w[\w.-]*@)?\w[\w.-]*)(?:\s*:\s*(\d+)|\s+slots\s*=\s*(\d+))?(?:\s+max[-_]slots\s*=\s*(\d+))?",
    re.I | re.A,
)


def is_local(name: str) -> bool:
    """Whether a host of this name is this one, and so needs no ssh."""
    return name in ("localhost", socket.gethostname())


def parse_hosts(text: str) -> Counter[str]:
    return _count(("-H", entry) for entry in text.split(","))


def read_hostfile(path: str) -> Counter[str]:
    """Return the number of ranks on each host, from a hostfile in Open MPI's syntax or MPICH's.

    A host that is listed once with no number gets 0, which stands for the launcher's default.
    """
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            text = file.read(_MOST_BYTES + 1)
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"cannot read --hostfile {path} as UTF-8 text: {error}") from None
    if len(text) > _MOST_BYTES:
        raise InputError(f"--hostfile {path} is over the limit of 1 MiB; is it the right file?")
    lines = [line.partition("#")[0].strip() for line in text.splitlines()]
    slots = _count((f"{path}, line {number}", line) for number, line in enumerate(lines, 1))
    slots.subtract(name for name in set(lines) if slots.get(name) == 1)
    return slots


def _count(entries: Iterable[tuple[str, str]]) -> Counter[str]:
    slots: Counter[str] = Counter()
    for place, entry in entries:
        if not entry.strip():
            continue
        found = _ENTRY.fullmatch(entry.strip())
        if not found or not 0 < (count := float(found[2] or found[3] or found[4] or 1)) <= _MOST_SLOTS:
            raise InputError(
                f"{place}: expected HOST, HOST:N or HOST slots=N, with N from 1 to {_MOST_SLOTS}, "
                f"got {entry.strip()[:80]!r}"
            )
        slots[found[1]] += int(count)
    return slots
