"""The classes and their order, which `meta_data.txt` may give: a class per line."""

import re
from collections.abc import Set

from hvdtrain.data.readers import lists
from hvdtrain.data.readers.folder import Folder
from hvdtrain.errors import InputError

_WORDNET_ID = re.compile(r"n[0-9]{8}")
_TITLE = re.compile(r"(class|label|name|id|wnid|synset|category|folder)(e?s)?([\W_].*)?", re.IGNORECASE)


def read(folder: Folder, top: str, folders: Set[str]) -> list[str]:
    """Return the listed classes, or none if there is no list. Only the last ones may lack a folder."""
    name = folder.find_list("meta_data.txt")
    if name is None:
        return []
    path = folder.watch(name)
    texts = _lines(path)
    every = [(number, _class_of(line, folders)) for number, line in texts.items()]
    rows = _without_header(every, folders)
    for number, title in every[: len(every) - len(rows)]:
        if not _TITLE.fullmatch(title):
            folder.notes.append(f"{path}, line {number}: {texts[number][:80]!r} is taken for a heading.")
    cut = [
        (n, name) for n, name in rows if texts[n].startswith(f"{name} ") and not _WORDNET_ID.fullmatch(name)
    ]
    for number, listed in cut[:1]:
        more = f", and {len(cut) - 1:,} more lines likewise" * (len(cut) > 1)
        folder.notes.append(
            f"{path}, line {number}: {texts[number][:80]!r} has no folder, and is taken for {listed!r} "
            f"with a description{more}. If that is right, put a tab after the name."
        )
    if not rows:
        raise InputError(f"{path} lists no classes. Each line should name a folder of {folder.path(top)}.")
    lines: dict[str, int] = {}
    for number, listed in rows:
        if lines.setdefault(listed, number) != number:
            raise lists.bad_line(path, number, f"the class {listed!r} is also on line {lines[listed]}")
    classes = list(lines)
    absent = [listed for listed in classes if listed not in folders]
    unlisted = len(folders - set(lines))
    if absent and (unlisted or absent != classes[-len(absent) :]):
        raise lists.bad_line(path, lines[absent[0]], f"{folder.path(top)} has no folder {absent[0]!r}")
    if absent:
        folder.notes.append(f"The last {len(absent):,} classes of {path} have no folder, and are left out.")
    if unlisted:
        folder.notes.append(
            f"{unlisted:,} folders of {folder.path(top)} are not in {path}, and are left out."
        )
    return classes


def of_labels(folder: Folder, labels: Set[str]) -> tuple[tuple[str, ...], dict[str, int]]:
    """Return the classes of these labels in order, and the class that each label means.

    Where the labels are numbers, `meta_data.txt` names the classes from 0 up.
    """
    numbers = {label: lists.whole_number(label) for label in labels}
    if None in numbers.values():
        _refuse_tags(folder, labels)
        spelling = {folded(label): label for label in sorted(labels)}
        classes = sorted(spelling.values())
        for label in sorted(labels - set(classes))[:1]:
            folder.notes.append(f"The labels {label!r} and {spelling[folded(label)]!r} count as one class.")
        for label in [each for each in classes if each.endswith(".") and each[:-1] in labels][:1]:
            folder.notes.append(f"The labels {label[:-1]!r} and {label!r} count as two classes.")
        if len(names := [each for each in classes if numbers[each] is None]) < len(classes) / 2:
            folder.notes.append(
                f"Most labels are whole numbers, but {names[0]!r} is not, and is a class too."
            )
        places = {folded(label): place for place, label in enumerate(classes)}
        return tuple(classes), {label: places[folded(label)] for label in labels}
    distinct = sorted({number or 0 for number in numbers.values()})
    places = {str(number): place for place, number in enumerate(distinct)}
    places |= {label: places[str(number)] for label, number in numbers.items()}
    if (name := folder.find_list("meta_data.txt")) is None:
        return tuple(map(str, distinct)), places
    path = folder.watch(name)
    names = [line.strip('"') for line in _lines(path).values()]
    names = names[1:] if len(names) > len(distinct) and _TITLE.fullmatch(names[0]) else names
    if distinct != list(range(len(set(names)))) or len(names) != len(distinct):
        raise InputError(
            f"{path} has {len(names):,} lines, but should name {len(distinct):,} labels, "
            f"from {distinct[0]} to {distinct[-1]}: a line for each, with its own name, from label 0."
        )
    return tuple(names), places


def folded(label: str) -> str:
    """Make labels equal that differ only in letter case, except single letters such as `a` and `A`."""
    return label.casefold() if len(label) > 1 else label


def _refuse_tags(folder: Folder, labels: Set[str]) -> None:
    """Refuse multi-label data: its labels are sets of a few words, and most extend another by one word."""
    tags = {label: frozenset(re.split(r"[\s,;|]+", label)) for label in labels}
    sets = set(tags.values())
    wider = sorted(label for label, words in tags.items() if any(words - {word} in sets for word in words))
    if len(wider) >= len(labels) / 2 and len(frozenset().union(*sets)) < len(labels):
        raise InputError(
            f"The labels in {folder.root}, such as {wider[0]!r}, are several tags for an image. The commands "
            "train one class for each, so multi-label data need a script of your own and `hvdtrain run`."
        )


def _lines(path: str) -> dict[int, str]:
    return {number: line.lstrip("\t,;") for number, line in lists.read_lines(path)}


def _class_of(line: str, folders: Set[str]) -> str:
    """Take the whole line, or its first field or word where a description follows."""
    candidates = [line, lists.split(line, lists.delimiter_of(line))[0].strip(), re.split(r"[\s,;]", line)[0]]
    names = [text.strip('"') for text in candidates]
    return next((name for name in names if name in folders or _WORDNET_ID.fullmatch(name)), names[0])


def _without_header(rows: list[tuple[int, str]], folders: Set[str]) -> list[tuple[int, str]]:
    """Drop the rows above the first class, where they cannot be a class whose folder is missing."""
    start = next((i for i, (_, name) in enumerate(rows) if name in folders or _WORDNET_ID.fullmatch(name)), 0)
    is_header = start and (
        all(_WORDNET_ID.fullmatch(name) for _, name in rows[start:]) or _TITLE.fullmatch(rows[start - 1][1])
    )
    return rows[start:] if is_header and start <= lists.MAX_HEADER_ROWS else rows
