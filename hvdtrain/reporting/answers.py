"""What `hvdtrain predict` writes: a CSV file, lines of JSON or lines of text."""

import csv
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from hvdtrain.checkpoint.files import check_writable, replacing
from hvdtrain.errors import InputError
from hvdtrain.reporting.tables import as_cell
from hvdtrain.reporting.terminal import printable, terminal_width

_COLUMNS = ["file", "class", "probability"]
#: When a CSV file lists all the errors, only this many are also printed.
_MOST_ERRORS_SHOWN = 10


class Answer(NamedTuple):
    file: str
    #: The likeliest classes with their probabilities. Empty if the image is unusable, and `error` says why.
    classes: list[tuple[int, float]]
    error: str = ""


def check_csv(path: str | None) -> None:
    check_writable({"--csv": path})
    if path and Path(path).exists():
        start = ",".join(_COLUMNS).encode()
        if not Path(path).is_file():
            raise InputError(f"--csv {path} is not a plain file: give a file, or --json for standard output")
        with open(path, "rb") as file:
            if file.read(len(start)) not in (b"", start):
                raise InputError(f"--csv {path} holds something other than predictions: give a new file")


@contextmanager
def writing_answers(
    classes: Sequence[str], top: int, total: int, path: str | None, as_json: bool
) -> Iterator[Callable[[Answer], None]]:
    """Yield a function that takes each answer. The CSV file appears only once it is whole."""
    errors = 0

    def write(answer: Answer) -> None:
        nonlocal errors
        named = [(classes[label], chance) for label, chance in answer.classes]
        errors += bool(answer.error)
        if answer.error and not (path and errors > _MOST_ERRORS_SHOWN):
            message = f"hvdtrain: error: Cannot read the image {answer.file}: {answer.error}."
            bar.write(printable(message), sys.stderr)
        if path:
            cells = [cell for pair in named for cell in pair] or [""] * 2 * top
            rows.writerow(map(as_cell, [answer.file, *cells, answer.error]))
        if as_json and named:
            likeliest = [{"name": name, "probability": chance} for name, chance in named]
            print(json.dumps({"image": answer.file, "classes": likeliest}))
        elif named and not path:
            print(printable(answer.file), *(f"{printable(n)}\t{chance:.4f}" for n, chance in named), sep="\t")
        bar.update()

    with ExitStack() as stack:
        if path:
            scratch = stack.enter_context(replacing(Path(path).resolve()))
            file = stack.enter_context(
                scratch.open("w", newline="", encoding="utf-8", errors="surrogateescape")
            )
            rows = csv.writer(file)
            further = [f"{name}_{place}" for place in range(2, top + 1) for name in _COLUMNS[1:]]
            rows.writerow([*_COLUMNS, *further, "error"])
        # Lines that are printed show the progress themselves.
        width = terminal_width() if path and not as_json else None
        options = {"unit": "image", "ncols": width, "nrows": 24, "leave": False, "disable": not width}
        bar = stack.enter_context(tqdm(total=total, file=sys.stdout, **options))
        yield write
    if path and not as_json:
        print(f"wrote {total:,} rows to {path}" + f", of which {errors:,} have an error" * bool(errors))
