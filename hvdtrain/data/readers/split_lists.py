"""Lists that divide one set of labelled images into training, validation and test images.

Either each split has a list, as with Food-101's `meta/train.txt` and `meta/test.txt`, or one list gives each
image's split, as CUB's `train_test_split.txt` does. Passing such a list over would train on the test images,
so one that cannot be read is refused.
"""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from hvdtrain.data.index import Dataset
from hvdtrain.data.readers import lists, splits
from hvdtrain.data.readers.columns import split_in
from hvdtrain.data.readers.folder import Folder
from hvdtrain.data.readers.named_images import NamedImages
from hvdtrain.data.readers.splits import TEST, TRAIN, VAL, Split
from hvdtrain.errors import InputError

_TEXT, _OTHER_FORMATS = (".txt", ".csv", ".tsv", ".lst", ".list"), (".json", ".mat", ".npy", ".pkl")
_SPLIT_WORD = re.compile(r"(trainval|train|val|test)(ing|id|idation)?(list|set|images?|files?|ids?|split)?")
#: A name with one of these words is that of a split, whatever the file holds.
_TELLING_WORD = re.compile(r"splits?|partitions?|setid|idx|indices")
_USUAL_WORD = re.compile(r"list|set|images?|files?|names?|ids?|data|dataset|eval|official|labels?")
#: In CUB's format, an image's id is followed by whether it is a training image.
_CUB_SPLITS = {"1": TRAIN, "0": TEST}


class _List(NamedTuple):
    name: str
    #: The split that the file's name gives. None if each row must give its own.
    split: Split | None
    #: Whether its name has a telling word, and whether all of its name's words are usual for a split.
    is_telling: bool
    is_usual: bool

    @property
    def is_text(self) -> bool:
        return self.name.lower().endswith(_TEXT)


def folder_of_classes(folder: Folder) -> str | None:
    """Return a folder such as `images/`, if it holds class folders and has lists of splits beside it."""
    top = folder.find_folder(splits.IMAGE_FOLDERS)
    inside = folder.list(top)[0] if top else ()
    are_classes = len(inside) > 1 and not splits.are_parts(inside) and not all(map(splits.is_split, inside))
    return top if are_classes and any(_candidates(folder)) else None


def gives_no_labels(folder: Folder) -> bool:
    """Whether a list for training has one field in each row, and so is no table of labels."""

    def has_one_field(name: str) -> bool:
        with suppress(InputError):
            lines = [line for _, line in islice(lists.read_lines(folder.watch(name)), 20)][-3:]
            return all(lists.has_image_extension(line) or not re.search(r"[\s,;]", line) for line in lines)
        return False

    found = (each for place in _candidates(folder) for each in place)
    return any(has_one_field(each.name) for each in found if each.split is TRAIN and each.is_text)


def divide(folder: Folder, data: Dataset, images: Callable[[], NamedImages], table: str = "") -> Dataset:
    """Divide the training images as the lists say, if there are any. `table` is the path of their labels."""
    places = [[each for each in place if folder.path(each.name) != table] for place in _candidates(folder)]
    if not any(places):
        return data
    named = images()
    for place in places:
        read = {each: rows for each in place if each.is_text and (rows := _rows(folder, each, named))}
        if read:
            return _divided(folder, data, _merged(folder, read), [each.name for each in read])
    for each in (each for place in places for each in place):
        # Beside a table, a file such as test.json mostly describes images that the table does not label.
        if each.is_telling or not (each.is_text or table or each.split is TRAIN):
            problem = "its rows do not name these images" if each.is_text else "its format cannot be read"
            raise _refusal(folder.path(each.name), problem)
    return data


def _candidates(folder: Folder) -> Iterator[list[_List]]:
    """Yield the files of each place whose names are those of splits."""
    places = [*folder.list_places, *splits.list_folders(folder)]
    # If --data-dir is a data set's images/ folder, the lists are one level up.
    is_inside = os.path.basename(folder.root).lower() in splits.PHOTO_FOLDERS
    if is_inside and os.access(folder.path(".."), os.R_OK):
        places += ["..", *splits.list_folders(folder, "..")]
    # A split that has its own folder needs no list. Under --val-split, the data's validation set is ignored.
    ignored = [split for split in (TRAIN, VAL, TEST) if splits.find(folder, split, flat=True)]
    ignored += [VAL] * (not folder.options.validation)
    for place in dict.fromkeys(places):
        names = [name for name in folder.list(place)[1] if name.lower().endswith(_TEXT + _OTHER_FORMATS)]
        found = (_described(os.path.join(place, name)) for name in names)
        yield [each for each in found if each and each.split not in ignored]


def _described(name: str) -> _List | None:
    stem = os.path.splitext(os.path.basename(name))[0]
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", stem)]
    named = [match[1] for match in map(_SPLIT_WORD.fullmatch, words) if match]
    is_telling = any(map(_TELLING_WORD.fullmatch, words))
    known = (_SPLIT_WORD, _TELLING_WORD, _USUAL_WORD)
    is_usual = all(any(pattern.fullmatch(word) for pattern in known) for word in words)
    split = {"val": VAL, "test": TEST}.get(named[0], TRAIN) if len(named) == 1 else None
    # A file such as class_indices.json has a telling word by chance.
    found = _List(name, split, is_telling and (is_usual or bool(named)), is_usual)
    is_split = named or any(word.startswith(("split", "partition", "setid")) for word in words)
    return found if is_split and "submission" not in words and (found.is_text or is_usual) else None


def _rows(folder: Folder, listed: _List, images: NamedImages) -> dict[str, Split]:
    """Return each listed image's split, or nothing if most rows name none of these images."""
    path, by_id = folder.watch(listed.name), _images_by_id(folder, listed.name)
    found: list[tuple[int, list[str], list[str]]] = []
    header: list[str] = []
    missing = 0
    try:
        lines = list(lists.read_lines(path))
    except InputError:
        if listed.is_usual:
            raise
        return {}
    for number, line in lines:
        cells = [cell.strip() for cell in lists.split(line, lists.delimiter_of(line))]
        paths = [cell for cell in cells if "/" in cell or lists.has_image_extension(cell)]
        given = by_id.get(cells[0]) or (paths or cells)[0]
        # The numbers in a file such as train_log.csv are epochs, and not the names of images.
        is_name = listed.is_usual or lists.whole_number(given) is None
        if matching := is_name and (images.find(line) or images.find(given)):
            found.append((number, matching, cells))
        elif found or paths or number > lists.MAX_HEADER_ROWS:
            missing += 1
        else:
            header = cells
    if len(found) <= missing:
        return {}
    rows: dict[str, Split] = {}
    for number, matching, cells in found:
        where = f"{path}, line {number}"
        if len(matching) > 1:
            raise _refusal(where, f"the image could be {matching[0]} or {matching[1]}")
        in_cubs_format = _CUB_SPLITS.get(cells[-1]) if by_id and len(cells) == 2 and not header else None
        if not (split := listed.split or in_cubs_format or _split_of_row(header, cells)):
            raise _refusal(where, "it does not say train, val or test")
        if rows.setdefault(matching[0], split) is not split:
            raise _refusal(where, f"an earlier line puts {matching[0]} in another split")
    if missing:
        folder.notes.append(f"{missing:,} rows of {path} name no image that is there.")
    return rows


def _images_by_id(folder: Folder, beside: str) -> dict[str, str]:
    """CUB's and NABirds' lists give an image's id, which `images.txt` turns into its path."""
    if not os.path.isfile(path := folder.watch(os.path.join(os.path.dirname(beside), "images.txt"))):
        return {}
    pairs = (re.split(r"[\s,;]+", line, maxsplit=1) for _, line in lists.read_lines(path))
    return {pair[0]: pair[1] for pair in pairs if len(pair) == 2 and lists.has_image_extension(pair[1])}


def _split_of_row(titles: list[str], cells: list[str]) -> Split | None:
    answers = map(split_in, titles + [""] * len(cells), cells)
    named = {splits.of_cell(each) for each in answers if not re.search(r"[/.]", each)} - {None}
    return named.pop() if len(named) == 1 else None


def _merged(folder: Folder, read: dict[_List, dict[str, Split]]) -> dict[str, Split]:
    # trainval.txt is the training and validation images together, so it counts only if they have no lists.
    joint = [each for each in read if "trainval" in os.path.basename(each.name).lower()]
    has_own_list = any(each.split is TRAIN for each in read.keys() - joint)
    merged: dict[str, Split] = {}
    sources: dict[Split | None, str] = {}
    for listed in sorted(read, key=lambda each: each in joint):
        rows = read[listed]
        if listed in joint:
            rows = {} if has_own_list else {k: v for k, v in rows.items() if merged.get(k) is not VAL}
        is_repeat = rows.items() <= merged.items()
        if not is_repeat and (other := sources.setdefault(listed.split, listed.name)) != listed.name:
            raise InputError(
                f"{folder.path(other)} and {folder.path(listed.name)} split the images in different ways. "
                "Copy the lists that you want into a folder of their own, and give that as --config-dir."
            )
        for image, split in rows.items():
            if merged.setdefault(image, split) is not split:
                raise _refusal(folder.path(listed.name), f"another list puts {image} in another split")
    return merged


def _divided(folder: Folder, data: Dataset, split_of: dict[str, Split], sources: list[str]) -> Dataset:
    examples, prefix, paths = data.train, folder.path(""), list(map(folder.path, sources))
    given = [split_of.get(examples.name(i).removeprefix(prefix)) for i in range(len(examples))]
    is_in = {split: np.array([each is split for each in given]) for split in (TRAIN, VAL, TEST, None)}
    # With no list for training, every image that is not held out is a training image.
    trained = is_in[TRAIN] if TRAIN in split_of.values() else is_in[None]
    if trained.all():
        return data
    if not (trained.any() or folder.options.scoring):
        raise _refusal(paths[0], "it leaves no image for training")
    held_out = VAL if is_in[VAL].any() else TEST
    counts = [f"{trained.sum():,} for training"]
    for split, purpose in ((VAL, "validation"), (TEST, "testing")):
        counts += [f"{is_in[split].sum():,} for {purpose}"] * bool(is_in[split].any())
    if unlisted := (is_in[None] & ~trained).sum():
        counts.append(f"{unlisted:,} that are not listed, and are left out")
    # Another reader may have remarked that it does not use these files.
    folder.notes[:] = [note for note in folder.notes if not note.startswith(tuple(paths))]
    folder.notes.append(f"The images are split by {' and '.join(paths)}: {', '.join(counts)}.")
    if not trained.any():  # Data that are only scored have the held-out images in the training set's place.
        return replace(data, train=examples.select(is_in[held_out]))
    if folder.options.validation and not len(data.val):
        data = replace(data, val=examples.select(is_in[held_out]), val_is_test=held_out is TEST)
    return replace(data, train=examples.select(trained))


def _refusal(where: str, problem: str) -> InputError:
    return InputError(
        f"{where}: this looks like a split of the images, but {problem}. Write the split as train.txt and "
        "val.txt or test.txt, with an image's path on each line. To use all images, move the file away."
    )
