"""Lines, fields and labels of list files, as editors and spreadsheets save them."""

import csv
import re
import unicodedata
from collections.abc import Iterator

from hvdtrain.data.images import EXTENSIONS
from hvdtrain.errors import InputError

MAX_LINE = 8192
#: Characters read at a time.
BLOCK = 1 << 17
#: Rows of titles and column names that may stand above the first entry.
MAX_HEADER_ROWS = 10

_PADDING = " \t,;\xa0\ufeff\u200b\x1a"
_NUMBER = re.compile(r"[+-]?\d{1,18}(\.\d*)?(e[+-]?\d\d?)?", re.IGNORECASE)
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
        line = line.rstrip(_PADDING).lstrip(" \xa0\ufeff\u200b")
        if line and not _is_comment(line.lstrip(_PADDING)):
            yield number, line


def _is_comment(line: str) -> bool:
    """Tell `#note` from the entry of a file such as `#1.jpg`."""
    return line[0] == "#" and (line[1:2] == " " or not any(each in line.lower() for each in EXTENSIONS))


def delimiter_of(line: str) -> str:
    """A tab, else the last semicolon or comma that is not part of an image's name, else a space."""
    if "\t" in line.lstrip():
        return "\t"
    bare = re.sub(r'"[^"]*"', '""', line)
    if _NAME_THEN_SPACE.fullmatch(line) or not {",", ";"} & set(bare):
        return " "
    return ";" if bare.rfind(";") > bare.rfind(",") else ","


def split(line: str, delimiter: str) -> list[str]:
    """Return a line's fields. They keep the spaces around them, so that they can be joined again."""
    if '"' in line:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return line.split() if delimiter == " " else line.split(delimiter)


def normalized(text: str) -> str:
    """Make equal what looks equal, such as an accent apart from its letter, or a hard space."""
    return unicodedata.normalize("NFKC", text)


def has_image_extension(text: str) -> bool:
    return text.lower().endswith(EXTENSIONS)


def whole_number(text: str) -> int | None:
    """Read `7`, a spreadsheet's `7.0` or NumPy's `7.000e+00`."""
    if text.isdecimal() and len(text) <= 18:
        return int(text)
    return int(float(text)) if _NUMBER.fullmatch(text) and float(text).is_integer() else None
