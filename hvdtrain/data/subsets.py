"""Applies `--num-classes` and `--val-split` to data of any format, and matches its classes with a run's."""

from dataclasses import replace

import numpy as np

from hvdtrain.data.index import Dataset
from hvdtrain.data.readers.class_list import folded
from hvdtrain.errors import InputError


def narrow(data: Dataset, num_classes: int | None, val_split: float | None) -> Dataset:
    """Keep the first `num_classes` classes, then hold out `val_split` of each for validation."""
    if num_classes is not None and num_classes != len(data.classes):
        data = _first_classes(data, num_classes)
    if val_split:
        data = _hold_out(data, val_split)
    return data


def _first_classes(data: Dataset, count: int) -> Dataset:
    if not 0 < count <= len(data.classes):
        raise InputError(f"--num-classes is {count}, but the data has {len(data.classes):,} classes.")
    train, val = (split.select(split.labels < count) for split in (data.train, data.val))
    if not len(train):
        raise InputError(f"--num-classes {count} leaves no training images: the lowest label is higher.")
    with_copies = (whole := data.val_with_copies) and whole.select(whole.labels < count)
    return replace(data, classes=data.classes[:count], train=train, val=val, val_with_copies=with_copies)


def _hold_out(data: Dataset, share: float) -> Dataset:
    """Split within each class. The choice ignores `--seed`, so that runs can be compared."""
    if not 0 < share < 1:
        raise InputError(f"--val-split is {share}, but must lie between 0 and 1, such as 0.1.")
    labels = data.train.labels
    shuffled = np.random.RandomState(0).permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    counts = np.bincount(labels)
    # Rounding the running total keeps the whole share right when the classes are small.
    wanted = np.diff(np.round(np.cumsum(counts) * share).astype(np.int64), prepend=0)
    wanted = np.minimum(wanted, counts - 1)
    place_in_class = np.arange(len(labels)) - np.repeat(np.cumsum(counts) - counts, counts)
    held_out = np.zeros(len(labels), bool)
    held_out[by_class] = place_in_class < np.repeat(wanted, counts)
    if not held_out.any():
        raise InputError(
            f"--val-split {share} of {len(labels):,} images leaves none for validation, since each "
            "class keeps at least one for training. Give a larger share, or add a val/ folder."
        )
    train, val = data.train.select(~held_out), data.train.select(held_out)
    return replace(data, train=train, val=val, val_is_test=False, val_with_copies=None)


def numbered_as(trained: list[str], data: Dataset) -> Dataset:
    """Give the validation images a run's labels: by their classes' names, or else by their numbers."""
    given, exact = data.classes, {name: label for label, name in enumerate(trained)}
    spellings = {folded(name): label for name, label in exact.items()}
    labels = np.array([exact.get(name, spellings.get(folded(name), -1)) for name in given], np.int32)
    if labels.min() < 0:
        pairs = zip(trained, given, strict=False)
        # Map files and TFRecords number their classes, and may have no names to compare.
        if len(given) == len(trained) and all(a == b or a.isdecimal() or b.isdecimal() for a, b in pairs):
            return data
        if labels.max() < 0 and "0" in given and set(given) <= set(map(str, range(len(trained)))):
            labels = np.array(list(map(int, given)), np.int32)
    if len(unknown := data.val.labels[labels[data.val.labels] < 0]):
        raise InputError(
            f"the run has {len(trained)} classes, this data has {len(given)}, and {given[unknown[0]]!r} is "
            f"none of the run's: {', '.join(trained[:10])}{', ...' * (len(trained) > 10)}"
        )
    return replace(data, val=replace(data.val, labels=labels[data.val.labels]))
