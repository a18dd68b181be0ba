"""Where the images are: decoded in memory, or encoded in files and inside archives."""

import os
import struct
import zlib
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from hvdtrain.data.images import MAX_FILE_BYTES, CorruptImage

_ZIP_HEADER = struct.Struct("<4s22xHH")


class Packing(IntEnum):
    """How an image lies inside a larger file."""

    PLAIN = 0
    ZIP_STORED = 1
    ZIP_DEFLATED = 2


@dataclass(frozen=True)
class Pixels:
    """Decoded images of one size, as an N x H x W x C array of uint8. Grey ones have one channel."""

    images: np.ndarray

    def name(self, row: int) -> str:
        return f"image {row}"

    def rgb(self, rows: int | np.ndarray) -> np.ndarray:
        images = self.images[rows]
        return images if images.shape[-1] == 3 else np.repeat(images, 3, axis=-1)


@dataclass(frozen=True)
class Files:
    """Encoded images. A few flat arrays describe them, so a million cost no Python objects."""

    root: str
    #: Every image's name, joined; `ends[row]` is where one stops. Names are relative to `root`.
    names: np.ndarray
    ends: np.ndarray
    #: `(archive, offset, length, packing)` per row; archive -1, or no rows at all, means a file of its own.
    spans: np.ndarray
    archives: tuple[str, ...]

    def name(self, row: int) -> str:
        start = self.ends[row - 1] if row else 0
        return os.path.join(self.root, os.fsdecode(self.names[start : self.ends[row]].tobytes()))

    def is_packed(self, row: int) -> bool:
        return len(self.spans) > 0 and self.spans[row, 0] >= 0

    def size_finder(self) -> Callable[[int], int]:
        """Return a function from a row to the bytes that its image takes, or to -1 if that is missing.

        It may be called for a million files, so it avoids the cost of `name`.
        """
        root, names, ends = os.fsencode(os.path.join(self.root, "")), self.names.data, self.ends.data
        has_spans = len(self.spans) > 0

        def size(row: int) -> int:
            if has_spans and self.is_packed(row):
                return int(self.spans[row, 2])
            name = names[ends[row - 1] if row else 0 : ends[row]].tobytes()
            try:
                return os.stat(name if name[:1] == b"/" else root + name).st_size
            except OSError:
                return -1

        return size

    def read(self, row: int) -> bytes:
        """Return an image's encoded bytes, or raise `CorruptImage`."""
        try:
            if self.is_packed(row):
                return self._read_span(*self.spans[row].tolist())
            return read_file(self.name(row))
        except OSError as error:
            raise CorruptImage(error.strerror or str(error)) from error
        except (zlib.error, struct.error) as error:
            raise CorruptImage("its zip entry is damaged") from error

    def _read_span(self, archive: int, offset: int, length: int, packing: int) -> bytes:
        _check_length(length)
        with open(os.path.join(self.root, self.archives[archive]), "rb", buffering=0) as file:
            if packing != Packing.PLAIN:
                magic, name, extra = _ZIP_HEADER.unpack(os.pread(file.fileno(), _ZIP_HEADER.size, offset))
                if magic != b"PK\x03\x04":
                    raise CorruptImage("its zip entry is damaged")
                offset += _ZIP_HEADER.size + name + extra
            data = os.pread(file.fileno(), length, offset)
        if packing == Packing.ZIP_DEFLATED:
            data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, MAX_FILE_BYTES + 1)
            _check_length(len(data))
        return data


def read_file(path: str) -> bytes:
    """Read one image file. A file descriptor takes half the time of `open` for a small one."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        length = os.fstat(descriptor).st_size
        _check_length(length)
        return os.read(descriptor, length)
    finally:
        os.close(descriptor)


def _check_length(length: int) -> None:
    if length > MAX_FILE_BYTES:
        raise CorruptImage(f"it is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")


class FilesBuilder:
    """Collects a reader's entries straight into flat arrays."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._names = bytearray()
        self._ends = array("q")
        self._spans = array("q")
        self._labels = array("i")
        self._archives: dict[str, int] = {}

    def __len__(self) -> int:
        return len(self._ends)

    def extend(self, names: list[str], labels: Iterable[int], spans: np.ndarray | None = None) -> None:
        """Add many images. `spans` is as in `Files`, with numbers from `archive_number`."""
        if spans is not None and len(spans):
            self._fill_spans()
            self._spans.frombytes(spans.astype(np.int64).tobytes())
        if names:
            # No name holds a zero byte, so it marks their ends.
            joined = os.fsencode("\0".join(names) + "\0")
            ends = np.flatnonzero(np.frombuffer(joined, np.uint8) == 0) - np.arange(len(names))
            self._ends.frombytes((ends + len(self._names)).astype(np.int64).tobytes())
            self._names += joined.replace(b"\0", b"")
            self._labels.extend(labels)

    def archive_number(self, archive: str) -> int:
        return self._archives.setdefault(archive, len(self._archives))

    def _fill_spans(self) -> None:
        self._spans.extend(array("q", (-1, 0, 0, 0)) * (len(self._ends) - len(self._spans) // 4))

    def finish(self) -> tuple[Files, np.ndarray]:
        """Return the images and their labels."""
        if self._spans:
            self._fill_spans()
        files = Files(
            self._root,
            np.frombuffer(self._names, np.uint8),
            np.frombuffer(self._ends, np.int64),
            np.frombuffer(self._spans, np.int64).reshape(-1, 4),
            tuple(self._archives),
        )
        return files, np.frombuffer(self._labels, np.int32)
