"""The run folder's CSV files, and `--summary-csv`."""

import csv
import io
import logging
import math
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, fields
from datetime import datetime
from pathlib import Path
from typing import Any

from hvdtrain.checkpoint import migrate
from hvdtrain.checkpoint.files import replacing, unused_name, write_json, writing
from hvdtrain.errors import InputError
from hvdtrain.locks import lock
from hvdtrain.trainer.records import Evaluation, Listener, Started, Step, TimeSpent

log = logging.getLogger(__name__)

_TIMING = ["step_seconds", "images_per_second", "bytes_sent", "seconds"]
_VALIDATION = ["val_examples", "val_loss", "val_accuracy", "val_top5_accuracy"]
#: The columns of metrics.csv and of epochs.csv. A script's own metrics are added after these.
COMMAND_COLUMNS = (
    ["step", "epoch", "learning_rate", "loss", "accuracy", *_TIMING, "skipped"],
    ["step", "epoch", "seconds", "train_loss", "train_accuracy", *_VALIDATION],
)
SCRIPT_COLUMNS = (
    ["step", "fit", "epoch", "learning_rate", "loss", "step_seconds", "examples_per_second", *_TIMING[2:]],
    ["step", "fit", "epoch", "seconds", "train_loss", "val_loss"],
)
_DELETING_SECONDS = 2.0
_DECIMAL_COMMA = re.compile(r"^(-?\d+),(\d+(?:[eE][-+]?\d+)?)$")


def as_cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.9g}"
    is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    # The quote keeps a spreadsheet from running the text as a formula.
    return f"'{value}" if is_formula else value


def _find_header(lines: Iterable[str], required: set[str]) -> tuple[list[str], str]:
    """Read up to the header that has the `required` columns. Return all its columns, and its separator."""
    for line in lines:
        for delimiter in ",;\t":
            columns = [name.strip() for name in next(csv.reader([line], delimiter=delimiter))]
            if required <= {name.lower() for name in columns}:
                return columns, delimiter
    return [], ","


def read_rows(path: Path, known: Iterable[str] = ()) -> Iterator[dict[str, str]]:
    """Yield the complete rows of one of our CSV files.

    A killed job may have left a partial row, and a spreadsheet may have saved the file in its own dialect.
    """
    if not path.exists() or not path.stat().st_size:
        return
    with path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
        lines = (line for line in file if line.endswith(("\n", "\r")) and "\0" not in line)
        columns, delimiter = _find_header(lines, {"step"})
        if not columns:
            raise InputError(f"{path} has been changed: no line of UTF-8 text names its column step")
        names = {name.lower(): name for name in ("step", *known)}
        names |= {old: new for old, new in migrate.RENAMED_COLUMNS.items() if new in names}
        for row in csv.DictReader(lines, [names.get(n.lower(), n) for n in columns], delimiter=delimiter):
            if (row["step"] or "").strip().isdigit() and None not in row and None not in row.values():
                yield {name: _DECIMAL_COMMA.sub(r"\1.\2", cell.strip()) for name, cell in row.items()}


class Table:
    """A CSV file that drops its rows after `last_step`. Each new row is flushed, and may add columns."""

    def __init__(self, path: Path, columns: list[str], last_step: int, fit: int | None = None) -> None:
        """`fit` is the number of a script's fit. If it is given, the rows of other fits are all kept."""
        self._fit = str(fit or "")
        try:
            found = next(read_rows(path, columns), ())
        except InputError as error:
            with writing(path):
                aside, found = path.rename(unused_name(path)), ()
            log.warning("%s. It is kept as %s", error, aside.name)
        self._path, self._columns = path, list(dict.fromkeys([*columns, *filter(None, found)]))
        self._seen_at = time.monotonic()
        self._rewrite(last_step)

    def add(self, *rows: Mapping[str, object]) -> None:
        # Restore a deleted file only after a delay. If the user is deleting the whole folder, a new file in
        # it would make that fail.
        self._seen_at = time.monotonic() if self._path.exists() else self._seen_at
        if time.monotonic() - self._seen_at > _DELETING_SECONDS:
            self._restore()
        named = [{str(as_cell(name)): as_cell(value) for name, value in row.items()} for row in rows]
        if new := dict.fromkeys(name for row in named for name in row if name not in self._columns):
            self._columns += new
            self.close()
            self._rewrite(math.inf)
        with writing(self._path):
            self._file.write(_lines([row.get(name, "") for name in self._columns] for row in named).encode())

    def _rewrite(self, last_step: float) -> None:
        path = self._path
        with replacing(path) as scratch, scratch.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, self._columns, extrasaction="ignore", lineterminator="\n")
            writer.writeheader()
            writer.writerows(
                row
                for row in read_rows(path, self._columns)
                if int(row["step"]) <= last_step or row.get("fit", "") not in ("", self._fit)
            )
        self._file = path.open("a+b", buffering=0)

    def _restore(self) -> None:
        """If the file has been deleted, write it again from the open descriptor, which can still read it."""
        if not (self._file.closed or self._path.exists()):
            with self._file as deleted, replacing(self._path) as scratch:
                deleted.seek(0)
                scratch.write_bytes(deleted.read())
            self._file = self._path.open("a+b", buffering=0)

    def close(self) -> None:
        self._restore()
        self._file.close()


def _lines(rows: Iterable[Iterable[object]], delimiter: str = ",") -> str:
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return text.getvalue()


class MetricFiles(Listener):
    def started(self, run: Started) -> None:
        self._folder, self._fit = run.folder, run.config.get("fit_number")
        steps, epochs = SCRIPT_COLUMNS if self._fit else COMMAND_COLUMNS
        self._steps = Table(run.folder.metrics, steps, run.step, self._fit)
        self._evaluations = Table(run.folder.epochs, epochs, run.evaluated_step, self._fit)
        self._times = Table(run.folder.times, [each.name for each in fields(TimeSpent)], run.step, self._fit)

    def stepped(self, step: Step) -> None:
        self._steps.add(self._row(step))

    def timed(self, ranks: list[TimeSpent]) -> None:
        self._times.add(*(asdict(each) | ({"fit": self._fit} if self._fit else {}) for each in ranks))

    def evaluated(self, evaluation: Evaluation) -> None:
        self._evaluations.add(self._row(evaluation))

    def on_confusions(self, record: dict[str, Any]) -> None:
        # If config.json is gone, the folder is being deleted, and a new file in it would make that fail.
        if self._folder.config.exists():
            write_json(self._folder.mistakes, record, indent=None)

    def ended(self, summary: dict[str, Any]) -> None:
        for table in (self._steps, self._evaluations, self._times):
            table.close()

    def _row(self, record: Step | Evaluation) -> dict[str, object]:
        own = {name: value for name, value in vars(record).items() if name != "scores"}
        if self._fit:  # A script's examples need not be images.
            own = {name.replace("images", "examples"): value for name, value in own.items()} | {
                "fit": self._fit
            }
        return {
            f"metric_{name}" if name in own else name: value for name, value in record.scores.items()
        } | own


class SummaryCsv(Listener):
    """Appends a row when a run ends. Many jobs may share the file, and a spreadsheet may have saved it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._read()

    def started(self, run: Started) -> None:
        self._run = run

    def ended(self, summary: dict[str, Any]) -> None:
        if summary["status"] != "interrupted":
            config, now = self._run.config, datetime.now().astimezone().isoformat(timespec="seconds")
            where = {"run": str(self._run.folder.path), "ended": now, "hosts": len(set(config["hosts"]))}
            self.append({**where, "learning_rate": config["scaled_learning_rate"], **summary})

    def append(self, row: Mapping[str, object]) -> None:
        path = self._path
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with lock(path.with_name(f".{path.name}.lock")):
                columns, delimiter, earlier = self._read()
                # If a job was killed after appending its row but before writing its summary, its rerun would
                # append the same row again.
                same = {name: str(as_cell(row.get(name))) for name in ("run", "steps", "seconds")}
                if any(same.items() <= each.items() for each in earlier):
                    return
                rows = [[as_cell(row.get(name, "")) for name in columns or row]]
                with path.open("a+b") as file:
                    file.seek(max(file.tell() - 1, 0))
                    gap = "" if file.read(1) in (b"", b"\n") else "\n"
                    file.write((gap + _lines(rows if columns else [list(row), *rows], delimiter)).encode())

    def _read(self) -> tuple[list[str], str, list[dict[str, str]]]:
        """Return the file's columns, separator and rows. A new or empty file has no columns."""
        try:
            text = self._path.read_text(encoding="utf-8-sig") if self._path.is_file() else ""
        except (OSError, UnicodeDecodeError) as error:
            raise InputError(f"--summary-csv {self._path} cannot be read as UTF-8 text: {error}") from None
        columns, delimiter = _find_header(lines := iter(text.splitlines()), {"run", "val_accuracy"})
        if text.strip() and not columns:
            raise InputError(
                f"--summary-csv {self._path} holds another table, with no run and val_accuracy columns: "
                "give a new file"
            )
        columns = [name.lower() for name in columns]
        return columns, delimiter, list(csv.DictReader(lines, columns, delimiter=delimiter))
