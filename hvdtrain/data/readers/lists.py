"""Lines, fields and labels of list files, as editors and spreadsheets save them."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator
from functools import partial

from hvdtrain.data.images import EXTENSIONS
from hvdtrain.errors import InputError

MAX_LINE = 8192
#: Rows of titles and column names that may stand above the first entry.
MAX_HEADER_ROWS = 10

_WHOLE_NUMBER = re.compile(r"[+-]?[0-9]{1,18}(?:\.0*)?")
_NAME_THEN_SPACE = re.compile(f'(.*(?:{"|".join(map(re.escape, EXTENSIONS))})"?) +([^,;]*)', re.IGNORECASE)


def bad_line(path: str, number: int, problem: str) -> InputError:
    return InputError(f"{path}, line {number}: {problem}.")


def read_lines(path: str) -> Iterator[tuple[int, str]]:
    """Yield `(line number, text)`, leaving out blank rows and `#` comments."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            for number, line in enumerate(iter(partial(file.readline, MAX_LINE), ""), 1):
                if "\0" in line:
                    raise UnicodeError
                if len(line) == MAX_LINE and line[-1] != "\n":
                    raise bad_line(path, number, f"it is longer than the limit of {MAX_LINE:,} characters")
                # Spreadsheets pad rows with delimiters, and joined files leave byte order marks inside.
                line = line.strip(" \t\n,;\xa0\ufeff\u200b\x1a")
                if line and not line.startswith("# ") and (line[0] != "#" or not _is_comment(line)):
                    yield number, line
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it again with the encoding UTF-8.") from error


def _is_comment(line: str) -> bool:
    """Tell `#note` from the entry of a file such as `#1.jpg`."""
    return not any(extension in line.lower() for extension in EXTENSIONS)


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
    return [text for field in fields if (text := field.strip())], delimiter


def has_image_extension(text: str) -> bool:
    return text.lower().endswith(EXTENSIONS)


def whole_number(text: str) -> int | None:
    """Read `7`, or a spreadsheet's `7.0`."""
    return int(text.partition(".")[0]) if _WHOLE_NUMBER.fullmatch(text) else None
