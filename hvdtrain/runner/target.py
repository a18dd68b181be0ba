"""What `hvdtrain run` is to run: a script, a Python command on PATH, a module, or a line of code."""

import builtins
import importlib.util
import os
import runpy
import shutil
import sys
import types
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from typing import ClassVar

from hvdtrain.errors import InputError

#: Enough bytes for the lines that name a command's interpreter. pip uses two lines for a long path.
_HEAD_BYTES = 1024


@dataclass(frozen=True)
class Target:
    name: str
    arguments: list[str]
    is_module: bool = False
    #: The error to show if `hvd.init()` cannot have the workers run this target too. Empty if it can.
    why_not_on_every_rank: ClassVar[str] = ""
    #: Whether `run` may be called a second time in one process.
    can_run_again: ClassVar[bool] = True

    @property
    def words(self) -> list[str]:
        """The end of a command line that names it."""
        return ["-m" if self.is_module else "--", self.name, *self.arguments]

    def check(self) -> None:
        """Raise if the script is missing. A module is not checked, as that would import its packages."""
        if not self.is_module:
            self._path()

    def run(self) -> None:
        """Run it as `python` would. Unlike with runpy, its module stays `__main__` for exit handlers."""
        path = "-m" if self.is_module else self._path()
        folder = os.getcwd() if self.is_module else str(Path(path).resolve().parent)
        sys.argv[:] = [path, *self.arguments]
        put_first_on_path(folder)
        if not (self.is_module or os.path.isfile(path)):  # A folder that has a __main__.py.
            runpy.run_path(path, run_name="__main__")
            return
        main = _new_main()
        if self.is_module:
            spec = _main_module(self.name)
            vars(main).update(__spec__=spec, __loader__=spec.loader, __package__=spec.parent)
            main.__file__ = sys.argv[0] = str(spec.origin)
            code = spec.loader.get_code(spec.name)  # type: ignore[union-attr]
        else:
            main.__file__ = os.path.abspath(path)
            main.__loader__ = SourceFileLoader("__main__", main.__file__)
            code = compile(Path(path).read_bytes(), main.__file__, "exec", dont_inherit=True)
        exec(code, vars(main))

    def _path(self) -> str:
        if os.path.exists(self.name):
            return self.name
        if not (command := shutil.which(self.name)):
            raise InputError(f"there is no script {self.name}")
        with open(command, "rb") as file:
            head = file.read(_HEAD_BYTES)
        if not (head.startswith(b"#!") and b"python" in b"".join(head.splitlines()[:2])):
            raise InputError(f"{command} is not a Python script. Name the script, or a module after -m")
        return command


class Code(Target):
    """The code that follows `-c`. `name` holds its text."""

    @property
    def words(self) -> list[str]:
        return ["-c", self.name, *self.arguments]

    def check(self) -> None:
        """There is nothing to find."""

    def run(self) -> None:
        sys.argv[:] = ["-c", *self.arguments]
        put_first_on_path("")
        exec(compile(self.name, "<string>", "exec", dont_inherit=True), vars(_new_main()))


def put_first_on_path(folder: str) -> None:
    """Put the folder first on `sys.path`, in place of the one that Python added for `hvdtrain`, if any."""
    sys.path[: 0 if sys.flags.safe_path else 1] = [folder]


def _new_main() -> types.ModuleType:
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__cached__=None, __builtins__=builtins)
    return main


def _main_module(name: str) -> ModuleSpec:
    """The module itself, or a package's `__main__`."""
    parts = name.split(".")
    for count in range(1, len(parts) + 1):
        parent = importlib.import_module(".".join(parts[: count - 1])) if count > 1 else None
        is_possible = all(parts) and (parent is None or hasattr(parent, "__path__"))
        if not is_possible or not (spec := importlib.util.find_spec(".".join(parts[:count]))):
            raise InputError(f"there is no module {name}")
    assert spec
    return spec if spec.submodule_search_locations is None else _main_module(f"{name}.__main__")
