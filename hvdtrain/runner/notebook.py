"""Reads and checks a notebook file that `hvdtrain run` is to run."""

import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

from hvdtrain.errors import InputError
from hvdtrain.runner.target import Target, put_first_on_path


class Cell(NamedTuple):
    #: Counts the code cells from 1, as Jupyter does when it runs them all.
    number: int
    source: str
    may_fail: bool


class Notebook(Target):
    """A notebook whose cells run in this rank's process. The file itself is never changed."""

    can_run_again = False

    def check(self) -> None:
        read_cells(self.name)

    def run(self) -> None:
        cells = read_cells(self.name)
        from hvdtrain.runner.shell import run_cells

        sys.argv[:] = [self.name, *self.arguments]
        put_first_on_path(str(Path(self.name).resolve().parent))
        run_cells(os.path.abspath(self.name), cells)


def require_the_extra(user: str) -> None:
    for package in ("ipykernel", "IPython", "nbformat"):
        if not importlib.util.find_spec(package):
            raise InputError(
                f"{user} needs hvdtrain's notebook extra, and {package} is not installed. "
                f"Run: {sys.executable} -m pip install ipykernel nbclient"
            )


def read_cells(path: str) -> list[Cell]:
    """Return the cells to run. The tags `skip-execution` and `raises-exception` are Jupyter's own."""
    try:
        content = json.loads(Path(path).read_bytes())
    except FileNotFoundError:
        raise InputError(f"there is no notebook {path}") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a notebook, as it is not valid JSON: {error}") from None
    require_the_extra(path)
    try:
        notebook = _in_format_4(content)
        language = _language(notebook.metadata)
        code = [each for each in notebook.cells if each.cell_type == "code"]
        found = [("".join(each.source), list(each.metadata.get("tags") or ())) for each in code]
    except Exception as error:  # nbformat fails in many ways on a file of another shape.
        raise InputError(f"{path} is not a notebook that Jupyter can read: {error}") from None
    if "python" not in language.lower():
        raise InputError(f"{path} is written in {language}, and hvdtrain runs only notebooks in Python")
    return [
        Cell(number, source, "raises-exception" in tags)
        for number, (source, tags) in enumerate(found, 1)
        if "skip-execution" not in tags
    ]


def _in_format_4(content: Any) -> Any:
    """Unlike `nbformat.read`, this does not validate the outputs and ids, which do not matter here."""
    import nbformat

    if not isinstance(content, dict) or not {"cells", "worksheets"} & content.keys():
        raise ValueError("it has no cells")
    return nbformat.convert(nbformat.reader.reads(json.dumps(content)), 4)


def _language(metadata: Any) -> str:
    kernel, details = metadata.get("kernelspec") or {}, metadata.get("language_info") or {}
    return str(kernel.get("language") or details.get("name") or "python")
