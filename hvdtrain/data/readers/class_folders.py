"""A folder per class, under `train/` and `val/` or on their own."""

import os
from collections.abc import Container, Mapping, Sequence

from hvdtrain.data.images import is_image_name
from hvdtrain.data.index import Dataset, Examples
from hvdtrain.data.readers import class_list, split_lists, splits, tables
from hvdtrain.data.readers.folder import Folder
from hvdtrain.data.readers.named_images import NamedImages
from hvdtrain.data.stores import FilesBuilder
from hvdtrain.errors import InputError

_TABLES_ELSEWHERE = "If a table in another folder has the labels, give that folder as --config-dir."


def read(folder: Folder) -> Dataset | None:
    top = splits.find(folder, splits.TRAIN) or ""
    val_dir = splits.find(folder, splits.VAL) or splits.find(folder, splits.TEST)
    if val_dir and not top and folder.options.scoring:
        top, val_dir = val_dir, None
    if val_dir and all(
        splits.VAL.fullmatch(name) or splits.TEST.fullmatch(name) for name in folder.list()[0]
    ):
        raise InputError(f"{folder.root} has {val_dir}/ but no train/ folder.")
    top = _unwrapped(folder, top, ()) if top else split_lists.folder_of_classes(folder) or ""
    present = dict.fromkeys(folder.list(top)[0])
    listed = class_list.read(folder, top, present.keys())
    files = FilesBuilder(folder.root)
    classes: list[str] = []
    for name in [name for name in listed if name in present] if listed else present:
        place = os.path.join(top, name)
        images = list(folder.images(place))
        files.extend(images, [len(classes)] * len(images))
        if images or listed:
            classes.append(name)
        else:
            folder.notes.append(f"{folder.path(place)} holds no images, so it is not a class.")
    if not len(files):
        if top:
            raise InputError(
                f"{folder.path(top)} has no images in class folders, such as {top}/cat/1.jpg, "
                f"and no table such as train.csv gives their labels. {_TABLES_ELSEWHERE}"
            )
        return None
    _check_classes(folder, top, classes)
    spelling = {class_list.folded(name): name for name in classes}
    for name in [] if listed else [each for each in classes if spelling[class_list.folded(each)] != each]:
        raise InputError(
            f"{folder.path(top)} has the folders {name!r} and {spelling[class_list.folded(name)]!r}. Merge "
            "them, or list all classes in meta_data.txt if they are two."
        )
    _note_loose_images(folder, top)
    train = Examples.of(*files.finish())
    # A class of meta_data.txt that has no folder keeps its place in the numbering, but has no label.
    labels: dict[str, int | None] = dict.fromkeys(listed or classes)
    labels.update((name, label) for label, name in enumerate(classes))
    val = None
    if top and val_dir and folder.options.validation:
        val_dir = _unwrapped(folder, val_dir, labels)
        val = _read_val(folder, val_dir, labels, present if listed else ())
    is_test = bool(val and not splits.find(folder, splits.VAL))
    data = Dataset("class folders", tuple(classes), train, val or train.select(slice(0)), val_is_test=is_test)
    if top and splits.find(folder, splits.VAL):
        return data
    return split_lists.divide(folder, data, lambda: NamedImages(folder, top))


def _unwrapped(folder: Folder, top: str, classes: Container[str]) -> str:
    """Look inside train/train/, which comes from unpacking train.zip into train/."""
    inside = folder.list(top)[0]
    if len(inside) == 1 and inside[0] not in classes and splits.is_split(inside[0]):
        place = f"{top}/{inside[0]}"
        return _unwrapped(folder, place, classes) if not os.path.islink(folder.path(place)) else top
    return top


def _note_loose_images(folder: Folder, top: str) -> None:
    if loose := list(filter(is_image_name, folder.list(top)[1])):
        first = folder.path(os.path.join(top, loose[0]))
        folder.notes.append(
            f"{len(loose):,} images, such as {first}, are in no class's folder, and are left out."
        )


def _check_classes(folder: Folder, top: str, classes: Sequence[str]) -> None:
    """Refuse folders that cannot be what the user means by classes."""
    here, first = folder.path(top).rstrip("/"), os.path.join(top, classes[0])
    if len(classes) == 1 and not folder.options.scoring:
        has_classes = len(folder.list(first)[0]) > 1
        advice = f"Did you mean {folder.path(first)}? " * has_classes + _TABLES_ELSEWHERE
        raise InputError(f"{here} has one folder of images, and so one class. {advice}")
    are_splits = sum(map(splits.is_split, classes)) > max(1, len(classes) / 2)
    if are_splits and any(map(splits.TRAIN.fullmatch, classes)):
        advice = f"Give {here} as --data-dir." if top else "Keep a folder for each class in train/ and val/."
        raise InputError(
            f"The folders {', '.join(classes[:5])} in {here} look like splits, not classes. {advice}"
        )
    inner = [name for name in folder.list(first)[0] if splits.TRAIN.fullmatch(name)]
    if inner and len(folder.list(os.path.join(first, inner[0]))[0]) > 1:
        raise InputError(f"The folders in {here} look like data sets. Did you mean {folder.path(first)}?")


def _read_val(
    folder: Folder, top: str, labels: Mapping[str, int | None], unlisted: Container[str]
) -> Examples | None:
    subfolders = folder.list(top)[0]
    if not any(name in labels for name in subfolders):
        if (listed := tables.read_val_list(folder, top, labels)) is None:
            folder.notes.append(
                f"{folder.path(top)} has no folder of a training class, and no list file such as val.txt "
                "gives its labels."
            )
        return listed
    _note_loose_images(folder, top)
    files = FilesBuilder(folder.root)
    for name in subfolders:
        place = os.path.join(top, name)
        if (label := labels.get(name)) is not None:
            images = list(folder.images(place))
            files.extend(images, [label] * len(images))
        elif name not in labels and name not in unlisted and any(folder.images(place)):
            raise InputError(f"{folder.path(place)} is a class that the training images lack.")
    return Examples.of(*files.finish())
