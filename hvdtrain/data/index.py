"""The index of examples that every reader produces."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from hvdtrain.data.conversion import PixelConversion, choose
from hvdtrain.data.images import USUAL_CONVERSION, CorruptImage, decode, opened
from hvdtrain.data.stores import Files, Pixels

#: The fingerprint covers the contents of this many image files of each split.
SAMPLED_FILES = 64
MAX_CLASSES = 1_000_000


@dataclass(frozen=True, eq=False)
class Examples:
    """Labelled images: example i is row `rows[i]` of the store, and has class `labels[i]`."""

    store: Files | Pixels
    rows: np.ndarray
    labels: np.ndarray
    conversion: PixelConversion = USUAL_CONVERSION

    @classmethod
    def of(cls, store: Files | Pixels, labels: np.ndarray) -> Examples:
        """Take every image of a store, in order."""
        return cls(store, np.arange(len(labels), dtype=np.int32), labels.astype(np.int32, copy=False))

    def __len__(self) -> int:
        return len(self.labels)

    def name(self, example: int) -> str:
        return self.store.name(int(self.rows[example]))

    def pixels(self, example: int) -> np.ndarray:
        """Return H x W x 3 uint8, as training sees it, or raise `CorruptImage`."""
        row, store = int(self.rows[example]), self.store
        return store.rgb(row) if isinstance(store, Pixels) else decode(store.read(row), self.conversion)

    def fault(self, example: int) -> str | None:
        """Say why an image is corrupt, if it is."""
        try:
            self.pixels(example)
        except CorruptImage as error:
            return str(error)
        return None

    def select(self, keep: np.ndarray | slice) -> Examples:
        return replace(self, rows=self.rows[keep], labels=self.labels[keep])

    def at(self, root: str) -> Examples:
        """Return the same examples, read from another copy of the folder."""
        return replace(self, store=replace(self.store, root=root)) if isinstance(self.store, Files) else self

    def digest(self) -> bytes:
        """Hash the index, and the images themselves: all if in memory, else an even sample."""
        digest = hashlib.sha256(np.ascontiguousarray(self.rows).data)
        digest.update(np.ascontiguousarray(self.labels).data)
        if isinstance(self.store, Pixels):
            for start in range(0, len(self.store.images), 256):  # A view of other strides is copied in parts.
                digest.update(np.ascontiguousarray(self.store.images[start : start + 256]).data)
            return digest.digest()
        digest.update(self.store.names.data)
        digest.update(self.store.spans.reshape(-1).data)
        for row in self.sample(SAMPLED_FILES):
            try:
                digest.update(self.store.read(row))
            except CorruptImage:
                digest.update(b"unreadable")
        return digest.digest()

    def choose_conversion(self) -> PixelConversion:
        def sampled(files: Files) -> Iterator[Any]:
            for row in self.sample(SAMPLED_FILES):
                with suppress(Exception):  # A corrupt image is reported when it is trained on.
                    yield opened(data := files.read(row)), data

        return choose(sampled(self.store)) if isinstance(self.store, Files) else USUAL_CONVERSION

    def sample(self, most: int) -> list[int]:
        """Return up to `most` rows of the store, spread evenly over the examples."""
        count = min(len(self), most)
        return self.rows[np.linspace(0, len(self) - 1, count).astype(np.int64)].tolist()


@dataclass(frozen=True, eq=False)
class Dataset:
    """A training set and a validation set over the same classes."""

    format: str
    classes: tuple[str, ...]
    train: Examples
    val: Examples
    #: False where a left-right flip changes an image's meaning.
    mirror: bool = True
    #: What the reader left out or found odd, as sentences for the user.
    notes: tuple[str, ...] = ()
    #: Whether `val` is the data's test set, which is scored but must not choose the best checkpoint.
    val_is_test: bool = False
    #: The validation set as it is on the disk, if copies of training images have been left out of `val`.
    val_with_copies: Examples | None = None

    @cached_property
    def fingerprint(self) -> str:
        """Identify the data, whatever its folder's path and its files' times."""
        names = "\n".join(self.classes).encode(errors="surrogateescape")
        val = self.val_with_copies or self.val
        return hashlib.sha256(names + self.train.digest() + val.digest()).hexdigest()[:32]

    @property
    def conversion(self) -> PixelConversion:
        return self.train.conversion

    def with_conversion(self, conversion: PixelConversion) -> Dataset:
        """`turns` stays on if this data needs it, as it affects only speed and changes no pixel."""
        conversion = conversion._replace(turns=conversion.turns or self.conversion.turns)
        return replace(
            self,
            train=replace(self.train, conversion=conversion),
            val=replace(self.val, conversion=conversion),
        )

    def at(self, root: str) -> Dataset:
        with_copies = self.val_with_copies and self.val_with_copies.at(root)
        return replace(self, train=self.train.at(root), val=self.val.at(root), val_with_copies=with_copies)
