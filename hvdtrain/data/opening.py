"""Opening a data set on all ranks."""

import logging
import os

import numpy as np

from hvdtrain.cluster import World
from hvdtrain.data.cache import load_index
from hvdtrain.data.copies import require_same_data, require_same_sizes
from hvdtrain.data.download import fetch_cifar10
from hvdtrain.data.index import Dataset
from hvdtrain.data.readers import arrays, builtin, cifar
from hvdtrain.data.readers.folder import ReadOptions, Stamp, reading, unchanged
from hvdtrain.data.subsets import narrow
from hvdtrain.errors import InputError

log = logging.getLogger(__name__)

DATASETS = ("cifar10", "digits", "synthetic")
_MOST_NOTES = 10
_TEST_SET_NOTE = (
    "The data has a test set and no validation set. The validation scores are the test set's, so they do not "
    "choose a best checkpoint. For that, hold out training images with --val-split 0.1."
)
#: With these formats, every rank reads all images and holds them in memory.
_IN_MEMORY = {"CIFAR-10's batches": cifar, "arrays": arrays}


def open_dataset(
    world: World,
    *,
    data_dir: str | None,
    dataset: str | None,
    num_classes: int | None = None,
    val_split: float | None = None,
    config_dir: str | None = None,
    image_column: str | None = None,
    label_column: str | None = None,
    image_size: int = 32,
    scoring: bool = False,
) -> Dataset:
    """Return the same data set on every rank, or raise the same `InputError`. Collective."""
    with world.raise_together():
        if dataset is not None and dataset not in DATASETS:
            raise InputError(f"--dataset is {dataset!r}, but must be one of {', '.join(DATASETS)}.")
        if data_dir is not None and dataset in ("digits", "synthetic"):
            raise InputError(f"--dataset {dataset} takes no --data-dir. Give one or the other.")
    world.require_same({"the data": "--data-dir" if data_dir is not None else dataset or "cifar10"})
    if dataset in ("digits", "synthetic"):
        with world.raise_together():
            data = builtin.digits() if dataset == "digits" else builtin.synthetic(image_size, num_classes)
    elif data_dir is None:
        with world.raise_together(), world.long_phase("downloading CIFAR-10"):
            if world.local_rank == 0:
                fetch_cifar10(bar=world.is_chief)
        with world.raise_together():
            archive = fetch_cifar10(bar=False)
        data = open_path(world, str(archive), ReadOptions())
    else:
        options = ReadOptions(config_dir, image_column, label_column, not val_split, scoring)
        data = open_path(world, data_dir, options)
    with world.raise_together():
        narrowed = narrow(data, num_classes, val_split)
        if not (scoring or len(narrowed.val)):
            among = " among those classes" if len(data.val) else ""
            advice = "Add some, or hold some of the training images out with --val-split 0.1."
            notes = data.notes[-_MOST_NOTES:]
            raise InputError(" ".join([f"{data_dir} has no validation images{among}.", *notes, advice]))
    if world.is_chief:
        for note in remarks(narrowed):
            if note != _TEST_SET_NOTE:
                log.warning("%s", note)
            elif not scoring:
                log.info("%s", note)
    return narrowed


def open_path(world: World, data_dir: str, options: ReadOptions) -> Dataset:
    """Open the data at a path, which may differ by host. It may have no validation images. Collective."""
    with world.raise_together(), reading():
        root = _existing("--data-dir", data_dir)
        options = options._replace(
            config_dir=options.config_dir and _existing("--config-dir", options.config_dir)
        )
        found = ((kind, path) for kind, reader in _IN_MEMORY.items() if (path := reader.find(root)))
        kind, path = next(found, ("image files", None))
        if path is None and not os.path.isdir(root):
            raise InputError(f"--data-dir {data_dir} is a file. Give the folder that holds the data.")
    world.require_same({"the data's format": kind})
    if path is None:
        return _open_files(world, root, options)
    with world.raise_together(), world.long_phase(f"reading {kind}"), reading():
        data = _IN_MEMORY[kind].read(path, options)
    if world.size > 1:
        require_same_data(world, data, root)
    return data


def remarks(data: Dataset) -> list[str]:
    """Return what the user should know about a data set that can be trained on."""
    notes = list(data.notes[:_MOST_NOTES])
    if len(data.notes) > _MOST_NOTES:
        notes.append(f"There are {len(data.notes) - _MOST_NOTES:,} more such remarks.")
    notes += data.conversion.describe() + [_TEST_SET_NOTE] * (data.val_is_test and len(data.val) > 0)
    empty = np.flatnonzero(np.bincount(data.train.labels, minlength=len(data.classes)) == 0)
    if len(empty) and data.format != "synthetic":
        notes.append(
            f"{len(empty):,} of {len(data.classes):,} classes have no training images, "
            f"such as {data.classes[empty[0]]!r}."
        )
    return notes


def _open_files(world: World, root: str, options: ReadOptions) -> Dataset:
    """Rank 0 lists the files for all. A host with a copy of its own lists that once, to compare."""

    def index() -> tuple[Dataset, dict[str, Stamp]]:
        with reading():
            return load_index(root, options)

    data, stamps = world.on_chief(index)
    data = data.at(root)
    data = data.with_conversion(world.on_chief(data.train.choose_conversion))
    if world.size == 1:
        return data
    places = world.allgather((world.host, root))
    checked, is_copy = None, False
    with world.raise_together(), world.long_phase("checking this host's data"):
        if places.index((world.host, root)) == world.rank:
            is_copy = not world.is_chief and not unchanged(root, stamps)
            checked = index()[0] if is_copy else data
    require_same_data(world, checked, root)
    if any(world.allgather(is_copy)):
        require_same_sizes(world, checked if is_copy or world.is_chief else None)
    return data


def _existing(flag: str, given: str) -> str:
    path = os.path.abspath(os.path.expanduser(given))
    if not given or not os.path.exists(path):
        raise InputError(f"{flag} {given or repr(given)} does not exist.")
    return path
