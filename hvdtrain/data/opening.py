"""Opening a data set on all ranks."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from hvdtrain.data.images import is_image_name
from hvdtrain.data.index import Dataset, Examples
from hvdtrain.data.readers import builtin
from hvdtrain.data.stores import FilesBuilder
from hvdtrain.data.subsets import narrow

if TYPE_CHECKING:
    from hvdtrain.cluster import World


def _folders(root: str) -> Dataset:
    classes = sorted(os.listdir(f"{root}/train"))
    splits = []
    for split in ("train", "val" if os.path.isdir(f"{root}/val") else "test"):
        files = FilesBuilder(root)
        for name in sorted(os.listdir(f"{root}/{split}")):
            for image in sorted(filter(is_image_name, os.listdir(f"{root}/{split}/{name}"))):
                files.add(f"{split}/{name}/{image}", classes.index(name))
        splits.append(Examples.of(*files.finish()))
    return Dataset("class folders", tuple(classes), splits[0], splits[1])


def open_dataset(
    world: World,
    *,
    data_dir: str | None,
    dataset: str | None,
    num_classes: int | None = None,
    val_split: float | None = None,
    config_dir: str | None = None,
    image_size: int = 32,
) -> Dataset:
    with world.agree():
        if data_dir is not None:
            data = _folders(data_dir)
        else:
            data = builtin.digits() if dataset == "digits" else builtin.synthetic(image_size, num_classes)
        return narrow(data, num_classes, val_split)
