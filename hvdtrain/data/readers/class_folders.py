"""A folder per class, under `train/` and `val/` or on their own."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping

from hvdtrain.data.images import is_image_name
from hvdtrain.data.index import Dataset, Examples
from hvdtrain.data.readers import class_list, val_list
from hvdtrain.data.readers.folder import Folder, Stamp
from hvdtrain.data.stores import FilesBuilder
from hvdtrain.errors import InputError

_TRAIN = ("train", "training")
_VAL = ("val", "validation", "valid", "test", "testing")


def read(folder: Folder) -> Dataset | None:
    top = folder.find_folder(_TRAIN) or ""
    val_dir = folder.find_folder(_VAL)
    present = folder.list(top)[0]
    if not top and val_dir and all(name.lower() in _VAL for name in present):
        raise InputError(f"{folder.root} has {val_dir}/ but no train/ folder.")
    listed = class_list.read(folder, top, present)
    files = FilesBuilder(folder.root)
    classes: list[str] = []
    for name in [name for name in listed if name in present] if listed else present:
        place = os.path.join(top, name)
        images = list(_images(folder, place))
        files.extend(images, [len(classes)] * len(images))
        if images or listed:
            classes.append(name)
        else:
            folder.notes.append(f"{folder.path(place)} holds no images, so it is not a class.")
    if not len(files):
        if top:
            raise InputError(f"{folder.path(top)} has no images in class folders, such as {top}/cat/1.jpg.")
        return None
    if not top and len(classes) == 1:
        raise InputError(f"{folder.root} has one folder of images. Did you mean {folder.path(classes[0])}?")
    train = Examples.of(*files.finish())
    # Classes that meta_data.txt sets aside keep their place in the numbering, with no label.
    labels: dict[str, int | None] = dict.fromkeys(listed or classes)
    labels.update((name, label) for label, name in enumerate(classes))
    val = _read_val(folder, val_dir, labels, present if listed else ()) if top and val_dir else None
    return Dataset("class folders", tuple(classes), train, val or train.select(slice(0)))


def _read_val(
    folder: Folder, top: str, labels: Mapping[str, int | None], unlisted: tuple[str, ...]
) -> Examples | None:
    subfolders = folder.list(top)[0]
    if not any(name in labels for name in subfolders):
        if name := val_list.find(folder, top):
            return val_list.read(folder, name, _images(folder, top), top, labels)
        if not subfolders:
            folder.notes.append(
                f"{folder.path(top)} has no class folders, and no list file such as val.txt gives its labels."
            )
            return None
    files = FilesBuilder(folder.root)
    for name in subfolders:
        place = os.path.join(top, name)
        if (label := labels.get(name)) is not None:
            images = list(_images(folder, place))
            files.extend(images, [label] * len(images))
        elif name not in labels and name not in unlisted and any(_images(folder, place)):
            raise InputError(f"{folder.path(place)} is a class that the training images lack.")
    return Examples.of(*files.finish())


def _images(folder: Folder, place: str, above: tuple[Stamp, ...] = ()) -> Iterator[str]:
    """Yield the images in a folder and below it, in sorted order."""
    subfolders, files = folder.list(place)
    if folder.stamps[place] in above:  # A link back up the tree.
        return
    for name in files:
        if is_image_name(name):
            yield f"{place}/{name}"
    for name in subfolders:
        yield from _images(folder, f"{place}/{name}", (*above, folder.stamps[place]))
