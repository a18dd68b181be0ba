"""Where in the script a fit is called: the lines on the stack, and the rounds of the loops around them.

Two members of an ensemble may be alike in all else. A script that skips its finished members must not get the
first one's weights for the next.
"""

import dis
import functools
import hashlib
import inspect
import itertools
import sys
from pathlib import Path
from types import CodeType
from typing import Any

from hvdtrain.workers.script_code import is_library, script_modules

_STORES = ("STORE_FAST", "STORE_NAME", "STORE_GLOBAL", "STORE_DEREF")


def current_place() -> dict[str, str]:
    """Both entries are digests, because a loop may run over secrets."""
    frame: Any = inspect.currentframe()
    lines, rounds = [], []
    # What lies below `hvdtrain run` itself depends on how the job was launched.
    while (frame := frame.f_back) and not frame.f_globals.get("__name__", "").startswith("hvdtrain.runner."):
        if not is_library(frame.f_code.co_filename):
            lines.append((frame.f_code.co_name, frame.f_lineno))
            names = _counters(frame.f_code, frame.f_lasti)
            values = (frame.f_locals.get(name, frame.f_globals.get(name)) for name in names)
            rounds += [repr(each) for each in values if isinstance(each, str | Path) or _is_number(each)]
    return {"lines": digest(repr(lines).encode()), "loops": digest(repr(rounds).encode())}


def script_digest() -> str:
    """Of the main file and its arguments."""
    script = Path(getattr(sys.modules["__main__"], "__file__", None) or "")
    return _slow_digest(repr(sys.argv[1:]), script.read_bytes() if script.is_file() else b"")


@functools.lru_cache(maxsize=1)
def _slow_digest(arguments: str, salt: bytes) -> str:
    """The arguments may hold a password, and a quick hash would let a reader of the folder try guesses."""
    return hashlib.scrypt(arguments.encode(), salt=salt, n=1 << 14, r=8, p=1, dklen=6).hex()


def module_digests() -> dict[str, str]:
    """Of the script's own modules that it has imported so far."""
    files = {name: sys.modules[name].__file__ for name in script_modules() if name != "__main__"}
    return {name: _file_digest(file) for name, file in files.items() if file and Path(file).is_file()}


@functools.cache
def _file_digest(file: str) -> str:
    return digest(Path(file).read_bytes())


def _counters(code: CodeType, offset: int) -> list[str]:
    """The targets of the `for` loops around an instruction, and the names that a loop counts up in steps."""
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    jumps = (each for each in instructions if each.opcode in dis.hasjrel)
    loops = [range(x.argval, x.offset) for x in jumps if x.argval <= offset < x.offset]
    names: list[str] = []
    for index, instruction in enumerate(instructions):
        if instruction.opname == "FOR_ITER" and instruction.offset < offset < instruction.argval:
            following = instructions[index + 1 :]
            targets = itertools.takewhile(
                lambda each: each.opname.startswith((*_STORES, "UNPACK")), following
            )
            names += [name for each in targets for name in _stored_by(each)]
        elif instruction.argrepr == "+=" and any(instruction.offset in each for each in loops):
            is_fixed = instructions[index - 1].opname in ("LOAD_CONST", "LOAD_SMALL_INT")
            names += _stored_by(instructions[index + 1]) if is_fixed else []
    return names


def _stored_by(instruction: dis.Instruction) -> list[str]:
    """From Python 3.13 on, one instruction may store two names, or store one and load another."""
    if not instruction.opname.startswith(_STORES):
        return []
    names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
    return list(names[: instruction.opname.count("STORE")])


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or getattr(value, "ndim", None) == 0


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]
