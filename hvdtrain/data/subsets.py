"""`--num-classes` and `--val-split`: the same choice of examples for every format."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from hvdtrain.data.index import Dataset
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
    return replace(data, classes=data.classes[:count], train=train, val=val)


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
    return replace(data, train=data.train.select(~held_out), val=data.train.select(held_out))
