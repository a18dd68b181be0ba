"""CIFAR-10, or other data in its binary or pickled format, packed or not. Each rank holds it in memory."""

import gzip
import io
import os
import pickle
import re
import tarfile
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from hvdtrain.data.index import Dataset, Examples
from hvdtrain.data.readers.folder import ReadOptions
from hvdtrain.data.stores import Pixels
from hvdtrain.errors import InputError

CLASSES = tuple(["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"])

_PIXELS = 3 * 32 * 32
_TEST = "test_batch"
_FILES = re.compile(r"(data_batch_[1-9][0-9]?|test_batch)(\.bin)?|batches\.meta(\.txt)?")
_LARGEST_BATCH = 64 << 20
# Keras unpacks into a folder of the archive's name plus "-target".
_PICKLED = "cifar-10-batches-py"
_FOLDERS = ("", "cifar-10-batches-bin", _PICKLED, f"{_PICKLED}-target/{_PICKLED}")
_ARCHIVES = tuple(
    f"cifar-10-{edition}.{ending}"
    for edition in ("binary", "python", "batches-py")
    for ending in ("tar.gz", "tgz", "tar")
)


def find(path: str) -> str | None:
    """Return the folder of batches or the archive, if `path` is or holds one."""
    if os.path.isfile(path):
        return path if path.lower().endswith((".tar.gz", ".tgz", ".tar")) else None
    for folder in (os.path.join(path, name) for name in _FOLDERS):
        if os.path.isdir(folder) and any("_batch" in name for name in _files(folder)):
            return folder
    return next(filter(os.path.isfile, (os.path.join(path, name) for name in _ARCHIVES)), None)


def read(path: str, options: ReadOptions) -> Dataset:
    batches, sources, edition, classes = {}, {}, "", CLASSES
    for name, data in _from_folder(path) if os.path.isdir(path) else _from_archive(path):
        batch = os.path.basename(name).removesuffix(".bin")
        if batch.startswith("batches.meta"):
            classes = _parse_classes(name, data)
        else:
            edition = "binary" if name.endswith(".bin") else "pickled"
            parse = _parse_binary if edition == "binary" else _parse_pickle
            batches[batch], sources[batch] = parse(name, data), name
    for batch, (_, labels) in batches.items():
        if len(wrong := np.flatnonzero((labels < 0) | (labels >= len(classes)))):
            problem = f"the label {labels[wrong[0]]} is not from 0 to {len(classes) - 1}"
            raise InputError(f"{sources[batch]}, record {wrong[0] + 1}: {problem}.")
    kind = f"{'CIFAR-10' if classes == CLASSES else 'CIFAR-10 format'}, {edition} edition"
    if options.scoring and list(batches) == [_TEST]:
        alone = _join([batches[_TEST]])
        return Dataset(kind, classes, alone, alone.select(slice(0)))
    lengths = {batch: len(labels) for batch, (_, labels) in batches.items()}
    genuine = classes == CLASSES and 10_000 in lengths.values()
    last = max([5 if genuine else 1, *(int(batch.rpartition("_")[2]) for batch in batches if batch != _TEST)])
    names = [f"data_batch_{number}" for number in range(1, last + 1)]
    if missing := [batch for batch in names + [_TEST] * options.validation if batch not in batches]:
        raise InputError(f"{path} is not a whole set of CIFAR's batches: it lacks {', '.join(missing)}.")
    # Only its length shows that a file was cut between two records. Other data may end in a short batch.
    full = max(lengths[batch] for batch in names)
    for batch in lengths if genuine else names[:-1]:
        if lengths[batch] < full:
            raise InputError(
                f"{batch} in {path} is truncated: it has {lengths[batch]:,} images, not {full:,}."
            )
    train = _join([batches.pop(name) for name in names])
    val = _join([batches[_TEST]]) if options.validation else train.select(slice(0))
    return Dataset(kind, classes, train, val, val_is_test=True)


def _join(batches: list[tuple[np.ndarray, np.ndarray]]) -> Examples:
    labels = np.concatenate([labels for _, labels in batches])
    images = np.empty((len(labels), 32, 32, 3), np.uint8)
    start = 0
    while batches:
        planes = batches.pop(0)[0]
        images[start : start + len(planes)] = planes.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        start += len(planes)
    return Examples.of(Pixels(images), labels)


def _files(folder: str) -> list[str]:
    """The binary edition's files sort last, so they are used where both editions are present."""
    names = sorted(filter(_FILES.fullmatch, os.listdir(folder)))
    return [name for name in names if os.path.isfile(os.path.join(folder, name))]


def _from_folder(folder: str) -> Iterator[tuple[str, bytes]]:
    for path in (os.path.join(folder, name) for name in _files(folder)):
        _check_size(path, os.path.getsize(path))
        with open(path, "rb") as file:
            yield path, file.read()


def _from_archive(path: str) -> Iterator[tuple[str, bytes]]:
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                if member.isfile() and _FILES.fullmatch(os.path.basename(member.name)):
                    name = f"{path}/{member.name}"
                    _check_size(name, member.size)
                    yield name, archive.extractfile(member).read()  # type: ignore[union-attr]
            # gzip verifies its checksum only at the end of the stream.
            archive.fileobj.read(_LARGEST_BATCH)
    except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is truncated or damaged. Download or copy it again.") from error


def _check_size(name: str, size: int) -> None:
    if size > _LARGEST_BATCH:
        raise InputError(f"{name} has {size:,} bytes, too many for a CIFAR-10 batch.")


def _parse_classes(name: str, data: bytes) -> tuple[str, ...]:
    try:
        is_text = name.endswith(".txt")
        names = data.decode("utf-8-sig").splitlines() if is_text else _unpickled(data)["label_names"]
        return tuple(filter(None, (os.fsdecode(each).strip() for each in names)))
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise InputError(f"{name} does not give the classes' names, in UTF-8: {error}.") from error


def _parse_binary(name: str, data: bytes) -> tuple[np.ndarray, np.ndarray]:
    if not data or len(data) % (1 + _PIXELS):
        raise InputError(f"{name} is truncated: {len(data):,} bytes are not a run of 3,073-byte records.")
    records = np.frombuffer(data, np.uint8).reshape(-1, 1 + _PIXELS)
    return records[:, 1:], records[:, 0]


def _parse_pickle(name: str, data: bytes) -> tuple[np.ndarray, np.ndarray]:
    try:
        batch = _unpickled(data)
        labels = np.array(batch["labels"], np.int64).reshape(-1)
        return batch["data"].planes(len(labels)), labels
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise InputError(f"{name} is truncated or is not a CIFAR-10 batch: {error}.") from error


def _unpickled(data: bytes) -> dict[str, Any]:
    return {os.fsdecode(k): v for k, v in _Unpickler(io.BytesIO(data), encoding="bytes").load().items()}


class _Inert:
    """Stands in for NumPy's constructors in a pickle, and only keeps what it is given."""

    def __init__(self, *arguments: Any) -> None:
        self._given = arguments

    def __setstate__(self, state: tuple) -> None:
        self._given = state

    def planes(self, count: int) -> np.ndarray:
        raw = max((part for part in self._given if isinstance(part, bytes | bytearray)), key=len)
        fortran = any(part is True or part == "F" for part in self._given)
        return np.frombuffer(raw, np.uint8).reshape((count, _PIXELS), order="F" if fortran else "C")


class _Unpickler(pickle.Unpickler):
    """Imports nothing, so no code can run from the file."""

    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] == "numpy" and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype"):
            return _Inert
        if (module, name) == ("_codecs", "encode"):  # How Python 3 writes bytes in protocol 2.
            return lambda text, _: text.encode("latin-1")
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}, which is refused")
