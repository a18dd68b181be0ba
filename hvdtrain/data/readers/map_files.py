"""CNTK map files: `path label` or `key path label`, with `...` and `archive.zip@/member` paths."""

from __future__ import annotations

import os
import posixpath
import zipfile
from collections.abc import Callable, Iterator

import numpy as np

from hvdtrain.data.index import MAX_CLASSES, Dataset, Examples
from hvdtrain.data.readers import lists
from hvdtrain.data.readers.folder import Folder
from hvdtrain.data.stores import FilesBuilder, Packing
from hvdtrain.errors import InputError

_PACKINGS = {zipfile.ZIP_STORED: Packing.ZIP_STORED, zipfile.ZIP_DEFLATED: Packing.ZIP_DEFLATED}
_ENCRYPTED = 1


def read(folder: Folder) -> Dataset | None:
    train_map = folder.find_list("train_map.txt", "train_map.csv")
    if train_map is None:
        return None
    zips = _Zips(folder)
    train = _read_map(folder, train_map, zips, MAX_CLASSES)
    classes = _name_classes(train)
    val_map = folder.find_list("val_map.txt", "val_map.csv", "test_map.txt", "test_map.csv")
    val = _read_map(folder, val_map, zips, len(classes)) if val_map else train.select(slice(0))
    return Dataset("map files", classes, train, val)


def _read_map(folder: Folder, name: str, zips: _Zips, num_classes: int) -> Examples:
    path = folder.watch(name)
    files = FilesBuilder(folder.root)
    for number, image, text in _entries(folder, name):
        label = lists.whole_number(text)
        if label is None or not 0 <= label < num_classes:
            raise lists.bad_line(
                path, number, f"the label {text!r} is not a whole number from 0 to {num_classes - 1:,}"
            )
        if "@" in image and (end := image.lower().find(".zip@")) >= 0:
            archive, member = image[: end + 4], image[end + 5 :].lstrip("/")
            try:
                span = zips.find(archive, member)
            except (OSError, zipfile.BadZipFile, NotImplementedError) as error:
                reason = getattr(error, "strerror", None) or error
                raise lists.bad_line(path, number, f"cannot read {folder.path(archive)}: {reason}") from error
            if span:
                files.add_span(image, label, archive, *span)
                continue
        files.add(image, label)
    if not len(files):
        raise InputError(f"{path} lists no images. Each line should be an image's path, a tab and a label.")
    return Examples.of(*files.finish())


def _entries(folder: Folder, name: str) -> Iterator[tuple[int, str, str]]:
    """Yield each line's number, image and label."""
    path = folder.path(name)
    here = posixpath.join(os.path.dirname(name), "")

    def resolve(image: str) -> str:
        image = image.replace("\\", "/")
        return here + image[3:].lstrip("/") if image.startswith("...") else image

    def exists(image: str) -> bool:
        return ".zip@" in image.lower() or os.path.isfile(folder.path(resolve(image)))

    headers_left = lists.MAX_HEADER_ROWS
    for number, line in lists.read_lines(path):
        fields, delimiter = lists.split(line)
        if len(fields) > 2 and delimiter != "\t":
            fields = _rejoin(line, fields, delimiter, exists)
        if 2 <= len(fields) <= 3 and (lists.has_image_extension(fields[-2]) or exists(fields[-2])):
            headers_left = 0
            yield number, resolve(fields[-2]), fields[-1]
        elif headers_left and not any(map(lists.has_image_extension, fields)):
            headers_left -= 1
        else:
            problem = (
                f"expected an image's path and a label, or a key, a path and a label, not {line[:200]!r}"
            )
            raise lists.bad_line(path, number, problem)


def _rejoin(line: str, fields: list[str], delimiter: str, exists: Callable[[str], bool]) -> list[str]:
    """Put together a path that holds the delimiter and was saved without quotes."""
    whole = line.rpartition(delimiter)[0].strip()
    if fields[0].isdigit():
        return [whole.partition(delimiter)[2].strip(), fields[-1]] if len(fields) > 3 else fields
    is_path = ".zip@" in fields[0].lower() or (".zip@" not in whole.lower() and exists(whole))
    return [whole, fields[-1]] if is_path and '"' not in line else fields


def _name_classes(train: Examples) -> tuple[str, ...]:
    """Name the classes after their images' folders if those tell them apart, else by number."""
    count = int(train.labels.max()) + 1
    _, first = np.unique(train.labels, return_index=True)
    _, from_end = np.unique(train.labels[::-1], return_index=True)
    names, again = (
        tuple(os.path.basename(os.path.dirname(train.name(example))) for example in examples.tolist())
        for examples in (first, len(train) - 1 - from_end)
    )
    return names if names == again and len(set(names)) == count else tuple(map(str, range(count)))


class _Zips:
    """Each archive's directory, read once."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._members: dict[str, dict[str, zipfile.ZipInfo]] = {}

    def find(self, archive: str, member: str) -> tuple[int, int, Packing] | None:
        if archive not in self._members:
            with zipfile.ZipFile(self._folder.watch(archive)) as opened:
                self._members[archive] = {info.filename: info for info in opened.infolist()}
        members = self._members[archive]
        # macOS writes UTF-8 names without the flag that says so, and zipfile then reads them as cp437.
        info = members.get(member) or members.get(member.encode().decode("cp437"))
        if info is None:
            return None
        if info.compress_type not in _PACKINGS or info.flag_bits & _ENCRYPTED:
            raise NotImplementedError("its members must be stored or deflated, with no password")
        return info.header_offset, info.compress_size, _PACKINGS[info.compress_type]
