"""A flat `val/` whose labels are in a list file."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping

from hvdtrain.data.index import Examples
from hvdtrain.data.readers import lists
from hvdtrain.data.readers.folder import Folder
from hvdtrain.data.stores import FilesBuilder
from hvdtrain.errors import InputError


def find(folder: Folder, top: str) -> str | None:
    """Return the list for the folder `top`, such as val.txt or val_10.txt, from beside it or inside it."""
    stem = "test" if top.lower().startswith("test") else "val(id|idation)?"
    pattern = re.compile(rf"(.*_)?{stem}([_-].*|[0-9]*)\.(txt|csv|tsv)", re.IGNORECASE)
    for place in (*folder.list_places, top):
        found = [name for name in folder.list(place)[1] if pattern.fullmatch(name)]
        if len(found) > 1:
            raise InputError(
                f"{folder.path(place)} has several lists for {top}/: {', '.join(found)}. "
                "Keep one, or put it in a folder of its own and give that as --config-dir."
            )
        if found:
            return os.path.join(place, found[0])
    return None


def read(
    folder: Folder, name: str, images: Iterable[str], top: str, labels: Mapping[str, int | None]
) -> Examples:
    """Read rows of `image label`, or rows that end in an ImageNet image number and a label from 1."""
    path = folder.watch(name)
    order = list(labels)
    known = _by_every_name(images, top)
    kept: dict[str, int] = {}
    seen: dict[str, int] = {}
    columns, width = lists.Columns(path), 0
    for row, (number, line) in enumerate(lists.read_lines(path)):
        cells, delimiter = columns.split(number, line)
        fields = [field.replace("\\", "/") for field in cells]
        numbers = [lists.whole_number(field) for field in fields]
        at = next((i for i, field in enumerate(fields[:-1]) if lists.has_image_extension(field)), None)
        # A row that names its image and also ends in that image's number is of the numbered kind.
        numbered = f"ILSVRC2012_val_{numbers[-2]:08d}" if len(fields) > 1 and numbers[-2] is not None else ""
        if numbered and (
            numbered in fields[at] if at is not None else fields[0] not in known or numbered in known
        ):
            width = width or len(fields)
            if len(fields) != width:  # With a cell gone, other numbers would pass for the last two.
                raise lists.bad_line(
                    path, number, f"it has {len(fields)} fields, but those above have {width}"
                )
            image, text, first = known.get(numbered, f"{top}/{numbered}.JPEG"), fields[-1], 1
        elif at is not None or (len(fields) > 1 and fields[0] in known):
            given, text, first = fields[at or 0], fields[(at or 0) + 1], 0
            image = known.get(given) or known.get(os.path.basename(given), os.path.join(top, given))
        elif not seen and row < lists.MAX_HEADER_ROWS and _is_header(fields, delimiter, labels):
            continue
        else:
            problem = f"expected an image's name or number and then its label, not {line[:200]!r}"
            raise lists.bad_line(path, number, problem)
        if seen.setdefault(image, number) != number:
            raise lists.bad_line(path, number, f"{image} is also on line {seen[image]}")
        found = _class_of(text, first, labels, order)
        if found is None:
            span = f"{first} to {len(order) - 1 + first:,}"
            problem = f"the label {text!r} is neither a training class nor a whole number from {span}"
            raise lists.bad_line(path, number, problem)
        if (label := labels[found]) is not None:
            kept[image] = label
    if not seen:
        raise InputError(f"{path} lists no images. Each line should be an image's name and its label.")
    files = FilesBuilder(folder.root)
    files.extend(list(kept), kept.values())
    return Examples.of(*files.finish())


def _by_every_name(images: Iterable[str], top: str) -> dict[str, str]:
    known = {}
    for image in images:
        base = os.path.basename(image)
        for key in (image, image[len(top) + 1 :], base, os.path.splitext(base)[0]):
            known[key] = image
    return known


def _is_header(fields: list[str], delimiter: str, labels: Mapping[str, int | None]) -> bool:
    """Tell a title or column names from a first entry that is damaged."""
    # A title in words may well end in a year.
    cells = fields[:1] if delimiter == " " else fields
    is_data = any(cell in labels or lists.whole_number(cell) is not None for cell in cells)
    return not is_data and not any(map(lists.has_image_extension, fields))


def _class_of(text: str, first: int, labels: Mapping[str, int | None], order: list[str]) -> str | None:
    index = lists.whole_number(text)
    if first == 0 or index is None:
        # Kaggle's ImageNet list has bounding boxes after the class.
        for name in (text, str(index), text.split()[0]):
            if name in labels:
                return name
    return order[index - first] if index is not None and 0 <= index - first < len(order) else None
