"""Runs a notebook's cells in an IPython shell that has no front end, so that they behave as a script does."""

import codecs
import os
import subprocess
import sys
import traceback
import warnings
from collections.abc import Iterable
from importlib.machinery import ModuleSpec
from types import ModuleType, TracebackType
from typing import Any

from ipykernel.zmqshell import KernelMagics
from IPython.core.compilerop import CachingCompiler
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

_CHUNK_BYTES = 1 << 16


class _Compiler(CachingCompiler):
    """Names each cell's code after its notebook, for tracebacks and for our messages."""

    cell_name = ""

    def get_code_name(self, raw_code: str, transformed_code: str, number: int) -> str:
        """A magic such as `%%capture` runs a cell within a cell, which needs a name of its own."""
        name, self.cell_name = self.cell_name, ""
        return name or super().get_code_name(raw_code, transformed_code, number)


class _Shell(InteractiveShell):
    #: The first error of the cell that is running. Magics such as `%run` show one, and do not raise it.
    error: BaseException | None = None

    def showtraceback(self, exc_tuple: Any = None, *args: Any, **kwargs: Any) -> None:
        self.error = self.error or (exc_tuple or sys.exc_info())[1]

    def showsyntaxerror(self, *args: Any, **kwargs: Any) -> None:
        self.showtraceback()

    def showindentationerror(self) -> None:
        self.showtraceback()

    def enable_gui(self, gui: Any = None) -> None:
        """Do nothing: `%matplotlib` calls this, but there are no windows."""

    def init_virtualenv(self) -> None:
        """All ranks must use the packages of their own interpreter, whichever environment is activated."""

    def system(self, cmd: str) -> None:
        """Run a `!` line. IPython's own version would swallow Ctrl-C, and end each line with CR LF."""
        command, decoder = self.var_expand(cmd, depth=1), codecs.getincrementaldecoder("utf-8")("replace")
        pipes: dict[str, Any] = dict(
            stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        with subprocess.Popen(command, shell=True, executable=os.environ.get("SHELL"), **pipes) as process:
            assert process.stdout
            while chunk := os.read(process.stdout.fileno(), _CHUNK_BYTES):
                print(decoder.decode(chunk), end="", flush=True)
        self.user_ns["_exit_code"] = process.returncode


def run_cells(path: str, cells: Iterable[tuple[int, str, bool]]) -> None:
    """Raise the error of the first cell that fails."""
    shell = _open_shell(path)
    for number, source, may_fail in cells:
        shell.error, shell.compile.cell_name = None, f"{path} cell {number}"
        result = shell.run_cell(source, store_history=True)
        error = shell.error or result.error_before_exec or result.error_in_exec
        if error is None:
            continue
        error.__traceback__ = _from_the_users_code(error)
        if not (may_fail and isinstance(error, Exception)):
            raise error
        traceback.print_exception(error)


def _open_shell(path: str) -> Any:
    os.environ.setdefault("MPLBACKEND", "module://matplotlib_inline.backend_inline")
    warnings.filterwarnings("ignore", "To exit: use", module="IPython")
    config = Config(HistoryManager={"enabled": False})
    shell = _Shell.instance(
        config=config, compiler_class=_Compiler, colors="nocolor", user_module=_main_module(path)
    )
    shell.register_magics(KernelMagics)
    shell.displayhook.write_output_prompt = lambda: None
    shell.user_ns.update(exit=sys.exit, quit=sys.exit)
    return shell


def _main_module(path: str) -> ModuleType:
    """Create `__main__`. Its `__file__` and `__spec__` are properties, so that `%run` cannot replace them."""

    class Main(ModuleType):
        # A rerun reads this file to tell whether the code was edited.
        __file__: Any = property(lambda self: path)
        # Without this, a process that multiprocessing spawns would run that file as Python.
        __spec__: Any = property(lambda self: ModuleSpec("__main__", None))

    return Main("__main__")


def _from_the_users_code(error: BaseException) -> TracebackType | None:
    """Return the traceback without IPython's own outer frames. For a syntax error, none remain."""
    trace = error.__traceback__
    while trace and trace.tb_frame.f_globals.get("__name__", "").startswith(("IPython.", "codeop")):
        trace = trace.tb_next
    return trace
