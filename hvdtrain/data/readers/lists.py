"""Lines, fields and labels of list files, as editors and spreadsheets save them."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator

from hvdtrain.data.images import EXTENSIONS
from hvdtrain.errors import InputError

MAX_LINE = 8192
#: Characters read at a time.
BLOCK = 1 << 17
#: Rows of titles and column names that may stand above the first entry.
MAX_HEADER_ROWS = 10

_NUMBER = re.compile(r"[+-]?\d{1,18}(\.\d*)?(e[+-]?\d\d?)?", re.IGNORECASE)
_PATH_TITLE = re.compile(r"(image|img|file)?[ _]?(path|name|file)|image|img")
_LABEL_TITLE = re.compile(r"(label|class|category|target|wnid|synset)([ _]?(id|index|idx))?")
_NAME_THEN_SPACE = re.compile(f'(.*(?:{"|".join(map(re.escape, EXTENSIONS))})"?) +([^,;]*)', re.IGNORECASE)


def bad_line(path: str, number: int, problem: str) -> InputError:
    return InputError(f"{path}, line {number}: {problem}.")


def read_blocks(path: str) -> Iterator[tuple[int, str]]:
    """Yield runs of whole lines, each with the number of its first."""
    number = 1
    try:
        with open(path, encoding="utf-8-sig") as file:
            while block := file.read(BLOCK) + file.readline(MAX_LINE + 1):
                if "\0" in block:
                    raise UnicodeError
                yield number, block
                number += block.count("\n")
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it again with the encoding UTF-8.") from error


def read_lines(path: str) -> Iterator[tuple[int, str]]:
    """Yield `(line number, text)`, leaving out blank rows and `#` comments."""
    for first, block in read_blocks(path):
        yield from lines_of(path, first, block)


def lines_of(path: str, first: int, block: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(block.split("\n"), first):
        if len(line) > MAX_LINE:
            raise bad_line(path, number, f"it is longer than the limit of {MAX_LINE:,} characters")
        # Spreadsheets pad rows with delimiters, and joined files leave byte order marks inside.
        line = line.strip(" \t,;\xa0\ufeff\u200b\x1a")
        if line and not (line[0] == "#" and _is_comment(line)):
            yield number, line


def _is_comment(line: str) -> bool:
    """Tell `#note` from the entry of a file such as `#1.jpg`."""
    return line.startswith("# ") or not any(extension in line.lower() for extension in EXTENSIONS)


def split(line: str) -> tuple[list[str], str]:
    """Return a line's fields and its delimiter: a tab, else a semicolon or comma, else the last space."""
    if "\t" in line:
        delimiter = "\t"
    elif named := _NAME_THEN_SPACE.fullmatch(line):
        return [named[1].strip('"'), named[2]], " "
    elif ";" in line or "," in line:
        delimiter = ";" if line.rfind(";") > line.rfind(",") else ","
    else:
        return line.rsplit(None, 1), " "
    if '"' in line:
        fields = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    else:
        fields = line.split(delimiter)
    return [field.strip() for field in fields], delimiter


class Columns:
    """Splits a file's lines in turn, and learns from a header where the label is."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._rows = 0
        #: From the image's column to the label's, if a header names other columns or another order.
        self.label_offset: int | None = None

    def split(self, number: int, line: str) -> tuple[list[str], str]:
        """Return the fields that are not empty, or under such a header just the image and its label."""
        fields, delimiter = split(line)
        self._rows += 1
        if self.label_offset is None and self._rows <= MAX_HEADER_ROWS:
            self.label_offset = _label_offset(fields)
        elif self.label_offset and (images := [i for i, f in enumerate(fields) if has_image_extension(f)]):
            at = images[0] + self.label_offset
            if not 0 <= at < len(fields) or not fields[at]:
                raise bad_line(self._path, number, "the label is missing")
            return [fields[images[0]], fields[at]], delimiter
        return [field for field in fields if field], delimiter


def _label_offset(header: list[str]) -> int | None:
    """Return how far the label's column is from the image's, unless the two end the row as usual."""
    paths, labels = (
        [i for i, title in enumerate(header) if pattern.fullmatch(title.lower())]
        for pattern in (_PATH_TITLE, _LABEL_TITLE)
    )
    if len(paths) != 1 or len(labels) != 1 or (paths[0], labels[0]) == (len(header) - 2, len(header) - 1):
        return None
    return labels[0] - paths[0]


def has_image_extension(text: str) -> bool:
    return text.lower().endswith(EXTENSIONS)


def whole_number(text: str) -> int | None:
    """Read `7`, a spreadsheet's `7.0` or NumPy's `7.000e+00`."""
    if text.isdecimal() and len(text) <= 18:
        return int(text)
    return int(float(text)) if _NUMBER.fullmatch(text) and float(text).is_integer() else None
