"""CNTK map files: `path label` or `key path label`, with `...` and `archive.zip@/member` paths."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from zipfile import BadZipFile

import numpy as np

from hvdtrain.data.images import EXTENSIONS
from hvdtrain.data.index import MAX_CLASSES, Dataset, Examples
from hvdtrain.data.readers import lists
from hvdtrain.data.readers.columns import Columns
from hvdtrain.data.readers.folder import Folder
from hvdtrain.data.readers.zips import ZipDirectory
from hvdtrain.data.stores import FilesBuilder
from hvdtrain.errors import InputError


def read(folder: Folder) -> Dataset | None:
    train_map = folder.find_list("train_map.txt", "train_map.csv")
    val_map = folder.find_list("val_map.txt", "val_map.csv", "test_map.txt", "test_map.csv")
    if train_map is None and folder.options.scoring:
        train_map, val_map = val_map, None
    if train_map is None:
        return None
    train, trained = _read_map(folder, train_map, MAX_CLASSES)
    classes = _name_classes(train)
    val = train.select(slice(0))
    if val_map and folder.options.validation:
        val = _read_map(folder, val_map, len(classes), np.sort(trained))[0]
    elif not folder.options.validation:  # --val-split could put an image's lines on both sides.
        train = train.select(np.sort(np.unique(trained, return_index=True)[1]))
    is_test = os.path.basename(val_map or "").lower().startswith("test")
    return Dataset("map files", classes, train, val, val_is_test=is_test)


def _read_map(
    folder: Folder, name: str, num_classes: int, trained: np.ndarray | None = None
) -> tuple[Examples, np.ndarray]:
    """Return the examples and their paths' hashes. A path whose hash is in sorted `trained` is refused."""
    path = folder.watch(name)
    parser = _Parser(folder, name)
    files = FilesBuilder(folder.root)
    directories: dict[str, ZipDirectory] = {}
    hashes = []
    for first, block in lists.read_blocks(path):
        numbers, images, texts = parser.parse(first, block)
        hashes.append(own := np.fromiter(map(hash, images), np.int64, len(images)))
        if trained is not None:
            for row in np.flatnonzero(trained.take(trained.searchsorted(own), mode="clip") == own).tolist():
                raise lists.bad_line(path, numbers[row], f"{images[row]} is a training image too")
        labels = {}
        for text in dict.fromkeys(texts):
            label = lists.whole_number(text)
            if label is None or not 0 <= label < num_classes:
                problem = f"the label {text!r} is not a whole number from 0 to {num_classes - 1:,}"
                raise lists.bad_line(path, numbers[texts.index(text)], problem)
            labels[text] = label
        spans = np.full((len(images) if "@" in block else 0, 4), -1)
        for archive, (rows, members) in _by_archive(images[: len(spans)]).items():
            try:
                directories[archive] = directories.get(archive) or ZipDirectory(folder.watch(archive))
            except (OSError, BadZipFile) as error:
                problem = f"cannot read {folder.path(archive)}: {getattr(error, 'strerror', None) or error}"
                raise lists.bad_line(path, numbers[rows[0]], problem) from error
            found, places = directories[archive].find(members)
            # A member that is not there stays a plain path, to be reported as a missing image.
            spans[np.array(rows)[found]] = np.insert(places, 0, files.archive_number(archive), axis=1)
        files.extend(images, map(labels.__getitem__, texts), spans)
    if not len(files):
        raise InputError(f"{path} lists no images. Each line should be an image's path, a tab and a label.")
    return Examples.of(*files.finish()), np.concatenate(hashes)


def _by_archive(images: list[str]) -> dict[str, tuple[list[int], list[str]]]:
    """Group the `archive.zip@/member` paths: each archive's rows, and their members."""
    groups: dict[str, tuple[list[int], list[str]]] = defaultdict(lambda: ([], []))
    for row, image in enumerate(images):
        if (end := image.lower().find(".zip@")) >= 0:
            rows, members = groups[image[: end + 4]]
            rows.append(row)
            members.append(image[end + 5 :].lstrip("/"))
    return groups


class _Parser:
    """Turns a map's blocks, in order, into their entries' line numbers, images and labels."""

    def __init__(self, folder: Folder, name: str) -> None:
        self._folder = folder
        self._path = folder.path(name)
        self._here = posixpath.join(os.path.dirname(name), "")
        self._columns = Columns(folder, self._path, self._exists)

    def parse(self, first: int, block: str) -> tuple[Sequence[int], list[str], list[str]]:
        # Once the layout is known, a block of tidy lines is read in one pass, several times faster.
        if self._columns.is_plain and block.endswith("\n"):
            tidy = _tidy_line(self._columns.delimiter).findall(block)
            if len(tidy) == block.count("\n"):
                images = self._resolve([image for image, _ in tidy])
                return range(first, first + len(tidy)), images, [label for _, label in tidy]
        lines = lists.lines_of(self._path, first, block)
        entries = [(number, *entry) for number, line in lines if (entry := self._columns.read(number, line))]
        return [e[0] for e in entries], self._resolve([e[1] for e in entries]), [e[2] for e in entries]

    def _resolve(self, images: list[str]) -> list[str]:
        images = [image.replace("\\", "/") for image in images]
        return [self._here + image[3:].lstrip("/") if image[:3] == "..." else image for image in images]

    def _exists(self, image: str) -> bool:
        path = self._resolve([image])[0]
        end = path.lower().find(".zip@")
        return os.path.isfile(self._folder.path(path[: end + 4] if end >= 0 else path))


@cache
def _tidy_line(delimiter: str) -> re.Pattern[str]:
    key = "" if delimiter == " " else rf"(?:[0-9]{{1,18}}{delimiter})?"
    extension = "|".join(extension[1:] for extension in EXTENSIONS)
    path = rf'[\w./\\][^\t\n",;]{{0,4000}}\.(?ai:{extension})'
    return re.compile(rf"^{key}({path}){delimiter}([0-9]{{1,18}})$", re.MULTILINE)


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
