"""`meta_data.txt`: a class per line, in the order of the labels."""

from __future__ import annotations

import re

from hvdtrain.data.readers import lists
from hvdtrain.data.readers.folder import Folder
from hvdtrain.errors import InputError

_WORDNET_ID = re.compile(r"n[0-9]{8}")


def read(folder: Folder, top: str, present: tuple[str, ...]) -> list[str]:
    """Return the listed classes, or none if there is no list. Only the last ones may lack a folder."""
    name = folder.find_list("meta_data.txt")
    if name is None:
        return []
    path, folders = folder.watch(name), set(present)
    rows = [(number, _class_of(line, folders)) for number, line in lists.read_lines(path)]
    rows = _without_header(rows, folders)
    if not rows:
        raise InputError(f"{path} lists no classes. Each line should name a folder of {folder.path(top)}.")
    lines: dict[str, int] = {}
    for number, listed in rows:
        if lines.setdefault(listed, number) != number:
            raise lists.bad_line(path, number, f"the class {listed!r} is also on line {lines[listed]}")
    classes = list(lines)
    absent = [listed for listed in classes if listed not in folders]
    unlisted = len(folders - lines.keys())
    if absent and (unlisted or absent != classes[-len(absent) :]):
        raise lists.bad_line(path, lines[absent[0]], f"{folder.path(top)} has no folder {absent[0]!r}")
    if absent:
        folder.notes.append(f"The last {len(absent):,} classes of {path} have no folder, and are left out.")
    if unlisted:
        folder.notes.append(
            f"{unlisted:,} folders of {folder.path(top)} are not in {path}, and are left out."
        )
    return classes


def _class_of(line: str, folders: set[str]) -> str:
    """Take the whole line, or its first field or word where a description follows."""
    candidates = [line, *lists.split(line)[0][:1], re.split(r"[\s,;]", line)[0]]
    names = [text.strip('"') for text in candidates]
    return next((name for name in names if name in folders or _WORDNET_ID.fullmatch(name)), names[0])


def _without_header(rows: list[tuple[int, str]], folders: set[str]) -> list[tuple[int, str]]:
    """Drop the rows above the first class, where they cannot be a class whose folder is missing."""
    start = next((i for i, (_, name) in enumerate(rows) if name in folders or _WORDNET_ID.fullmatch(name)), 0)
    titles = [name.lower() for _, name in rows[:start]]
    is_header = start and (
        all(_WORDNET_ID.fullmatch(name) for _, name in rows[start:])
        or re.match(
            r"(class|label|name|id|wnid|synset|category|folder)(e?s)?\b", titles[-1].replace("_", " ")
        )
    )
    return rows[start:] if is_header and start <= lists.MAX_HEADER_ROWS else rows
