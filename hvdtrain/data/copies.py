"""Checking that every host's copy of the data is the same as rank 0's."""

import numpy as np

from hvdtrain.cluster import World
from hvdtrain.data.index import Dataset, Examples
from hvdtrain.data.stores import Files
from hvdtrain.errors import InputError

#: How many image files of each split have their sizes compared between copies.
SIZED_FILES = 100_000


def require_same_data(world: World, data: Dataset | None, where: str) -> None:
    """Refuse to go on if a rank's data differs from rank 0's. A rank with None relies on another's check."""
    mine = None if data is None else (_describe(data), data.fingerprint)
    chief = world.broadcast(mine)
    with world.raise_together():
        if mine and chief and mine[1] != chief[1]:
            detail = f"it has {mine[0]}, and rank 0 has {chief[0]}"
            if mine[0] == chief[0]:
                detail = f"both have {mine[0]}, but names, labels or contents differ"
            raise InputError(f"{where} is not the data that {world.hosts[0]} has: {detail}.")


def require_same_sizes(world: World, data: Dataset | None) -> None:
    """Catch a copy that was interrupted: its index may be whole while files are short or missing."""
    splits = () if data is None else (data.train, data.val)
    with world.long_phase("comparing copies of the data"):
        mine = [_sizes(examples) for examples in splits]
    chief = world.broadcast(mine)
    with world.raise_together():
        for examples, here, there in zip(splits, mine, chief, strict=False):
            if len(differing := np.flatnonzero(here != there)):
                first = differing[0]
                name = examples.store.name(examples.sample(SIZED_FILES)[first])
                raise InputError(
                    f"{name} {_state(here[first])} here but {_state(there[first])} on {world.hosts[0]}. "
                    f"Files that differ: {len(differing):,}. Copy the data again."
                )


def _describe(data: Dataset) -> str:
    images = f"{len(data.train):,} training and {len(data.val):,} validation images"
    return f"{images} in {len(data.classes):,} classes"


def _sizes(examples: Examples) -> np.ndarray:
    store = examples.store
    assert isinstance(store, Files)
    rows, size = examples.sample(SIZED_FILES), store.size_finder()
    return np.array([0 if store.is_packed(row) else size(row) for row in rows], np.int64)


def _state(size: int) -> str:
    return "is missing" if size < 0 else f"has {size:,} bytes"
