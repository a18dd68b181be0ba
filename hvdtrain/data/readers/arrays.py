"""Images as arrays: an `.npz` file with Keras's names, or MNIST's IDX files. Each rank holds them."""

import gzip
import math
import os
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import islice
from typing import IO, Any, NamedTuple

import numpy as np

from hvdtrain.data.conversion import OUTLIERS, WHITE_INK
from hvdtrain.data.images import is_image_name
from hvdtrain.data.index import Dataset, Examples
from hvdtrain.data.leakage import without_copies
from hvdtrain.data.readers import class_list
from hvdtrain.data.readers.folder import Folder, ReadOptions
from hvdtrain.data.stores import Pixels
from hvdtrain.errors import InputError

#: In one array. As uint8, that is 4 GiB.
MAX_VALUES = 1 << 32
_MAX_LABEL_BYTES = 1 << 30
_CHUNK = 1 << 20
_IDX_IMAGES = re.compile(r"(.*)(train|t10k|test)[-_]images[-_.]idx[34]-ubyte(\.gz)?", re.IGNORECASE)
_PARTS = dict.fromkeys(("x", "image", "img", "data"), "x") | dict.fromkeys(("y", "label", "target"), "y")
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_DAMAGED = (zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError, struct.error, NotImplementedError)


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except _DAMAGED as error:
        raise InputError(f"{name} is truncated or damaged ({error}). Copy it again.") from error


class _Array(NamedTuple):
    """An array in an open file, whose position is at the array's first value."""

    name: str
    file: IO[bytes]
    shape: tuple[int, ...]
    dtype: np.dtype
    fortran: bool = False

    def chunks(self) -> Iterator[np.ndarray]:
        total = math.prod(self.shape)
        for start in range(0, total, _CHUNK):
            length = min(_CHUNK, total - start) * self.dtype.itemsize
            if len(data := self._read(length)) < length:
                raise InputError(f"{self.name} is truncated: it lacks values of its shape, {self.shape}.")
            yield np.frombuffer(data, self.dtype)
        if self._read(1):  # Reading to the end also verifies the checksum.
            raise InputError(f"{self.name} is damaged: it has more values than its shape, {self.shape}.")

    def _read(self, length: int) -> bytes:
        with _naming(self.name):
            return self.file.read(length)

    def shaped(self, flat: np.ndarray) -> np.ndarray:
        return flat.reshape(self.shape, order="F" if self.fortran else "C")


def find(path: str) -> str | None:
    """Return the `.npz` file or an IDX file of images, if `path` is or holds one."""
    if os.path.isfile(path):
        return path if path.lower().endswith(".npz") else None
    # torchvision keeps MNIST in raw/.
    for place in filter(os.path.isdir, (path, os.path.join(path, "raw"))):
        names = {name for name in os.listdir(place) if name[0] != "." and os.path.isfile(f"{place}/{name}")}
        unpacked = (name for name in names if name.removesuffix(".gz") not in names - {name})
        idx = list(filter(None, map(_IDX_IMAGES.fullmatch, unpacked)))
        trained = [match[0] for match in idx if match[2].lower() == "train"]
        npz = [name for name in names if name.lower().endswith(".npz")]
        found = sorted(trained or npz or (match[0] for match in idx))
        if found and not _holds_image_files(path):
            if len(found) > 1:
                advice = "Give one as --data-dir." if found[0] in npz else "Keep each in a folder of its own."
                raise InputError(f"{place} holds several data sets: {', '.join(found[:5])}. {advice}")
            return os.path.join(place, found[0])
    return None


def _holds_image_files(root: str) -> bool:
    """Image files are preferred, as arrays beside them were made from them or are something else."""
    for place, _, names in os.walk(root, followlinks=False):
        if any(re.match(r"train(_map\.|-\d+-of-|.*\.tfrecord)", name.lower()) for name in names):
            return True
        if place != root and any(map(is_image_name, names)):
            return True
    return any(os.path.isdir(os.path.join(root, name)) for name in ("train", "training"))


def read(path: str, options: ReadOptions) -> Dataset:
    folder, is_npz = Folder(os.path.dirname(path), options), path.lower().endswith(".npz")
    with ExitStack() as stack, _naming(path):
        found = (_npz_pairs if is_npz else _idx_pairs)(path, stack, options.scoring)
        pairs = list(islice(found, 1 + options.validation))
        for images, labels in pairs:
            _check(images, labels)
        given = [_labels(labels, has_details=not is_npz) for _, labels in pairs]
        stores = [Pixels(_pixels(images)) for images, _ in pairs]
    classes, numbers = class_list.of_labels(folder, set(given[0][0]))
    sets = []
    for (_, labels), (names, places), store in zip(pairs, given, stores, strict=True):
        if unknown := [name for name in names if name not in numbers]:
            raise InputError(f"{labels.name} has the label {unknown[0]!r}, which no training image has.")
        sets.append(Examples.of(store, np.array([numbers[name] for name in names], np.int32)[places]))
    train, val = (*sets, sets[0].select(slice(0)))[:2]
    # Grey arrays are mostly digits and letters, which a flip would change.
    mirror = stores[0].images.shape[-1] == 3
    is_test = not is_npz or pairs[-1][0].name.startswith("x_test")
    data = Dataset("npz" if is_npz else "IDX", classes, train, val, mirror, tuple(folder.notes), is_test)
    if len(stores) == 2 and np.array_equal(stores[0].images, stores[1].images):
        note = f"{path} has the same images for training and validation, so the scores are too good."
        return replace(data, notes=(*data.notes, note))  # Nobody stores an array twice by accident.
    # IDX files are published benchmarks, whose scores are quoted for the whole test set.
    return without_copies(data) if is_npz else data


def _npz_pairs(path: str, stack: ExitStack, scoring: bool) -> Iterator[tuple[_Array, _Array]]:
    archive = stack.enter_context(zipfile.ZipFile(path))
    members = {name.lower().removesuffix(".npy"): name for name in archive.namelist()}
    members = {_keras_name(key): name for key, name in members.items()} | members

    def opened(key: str) -> _Array:
        if key not in members:
            held = ", ".join(list(members)[:10]) or "nothing"
            raise InputError(
                f"{path} has no array {key}. It holds {held}, and needs x_train, y_train, x_test, y_test."
            )
        name, file = f"{key} in {path}", stack.enter_context(archive.open(members[key]))
        try:
            old = np.lib.format.read_magic(file) == (1, 0)
            read_header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
            shape, fortran, dtype = read_header(file)
        except ValueError as error:
            raise InputError(f"{name} is no NumPy array: {error}") from error
        if dtype.hasobject:
            raise InputError(f"{name} holds pickled Python objects, which are refused. Save a plain array.")
        return _Array(name, file, shape, dtype, fortran)

    held_out = [each for each in ("val", "valid", "test") if {f"x_{each}", f"y_{each}"} <= members.keys()]
    has_only_test_data = scoring and held_out and "x_train" not in members
    for split in held_out[:1] if has_only_test_data else ["train", *held_out]:
        yield opened(f"x_{split}"), opened(f"y_{split}")


def _keras_name(key: str) -> str:
    """Return Keras's name for an array, such as x_train for train_images."""
    words = re.split(r"[\W_]+", key)
    splits = [word[:5] if word.startswith(("train", "valid")) else word for word in words]
    split = next((word for word in splits if word in ("train", "val", "valid", "test")), None)
    part = next((_PARTS[word.removesuffix("s")] for word in words if word.removesuffix("s") in _PARTS), None)
    return f"{part}_{split}" if split and part and len(words) == 2 else key


def _idx_pairs(path: str, stack: ExitStack, scoring: bool) -> Iterator[tuple[_Array, _Array]]:
    place, match = os.path.dirname(path), _IDX_IMAGES.fullmatch(os.path.basename(path))
    assert match
    if match[2].lower() != "train" and not scoring:
        raise InputError(f"{path} has no training images beside it, such as train-images-idx3-ubyte.")
    present = [name for name in sorted(os.listdir(place)) if os.path.isfile(f"{place}/{name}")]

    def find_file(split: str, part: str) -> str | None:
        pattern = rf"{re.escape(match[1])}({split})[-_]{part}[-_.]idx\d-(ubyte|int)(\.gz)?"
        found = (name for name in present if re.fullmatch(pattern, name, re.IGNORECASE))
        return next((f"{place}/{name}" for name in found), None)

    def opened(name: str) -> _Array:
        opener: Any = gzip.open if name.lower().endswith(".gz") else open
        file = stack.enter_context(opener(name, "rb"))
        with _naming(name):
            zeros, kind, rank = struct.unpack(">HBB", file.read(4))
            if zeros or kind not in _IDX_TYPES:
                raise InputError(f"{name} is no IDX file. If it is gzipped, its name must end in .gz.")
            shape = struct.unpack(f">{rank}I", file.read(4 * rank))
        return _Array(name, file, shape, np.dtype(_IDX_TYPES[kind]))

    for split in ("train", "t10k|test"):
        if images := find_file(split, "images"):
            if not (labels := find_file(split, "labels")):
                raise InputError(
                    f"{images} has no file of labels beside it, such as train-labels-idx1-ubyte."
                )
            yield opened(images), opened(labels)


def _check(images: _Array, labels: _Array) -> None:
    """Check the shapes and sizes, which the headers give, before any value is read."""
    shape = images.shape
    if math.prod(shape) > MAX_VALUES or math.prod(labels.shape) * labels.dtype.itemsize > _MAX_LABEL_BYTES:
        raise InputError(
            f"{images.name} has the shape {shape}, and its labels {labels.shape}. The limits are 4 GiB "
            "of pixels and 1 GiB of labels, as each rank holds them all. Save the images as files."
        )
    has_channels = len(shape) == 4 and (shape[-1] in (1, 3, 4) or shape[1] in (1, 3))
    if not (len(shape) == 3 or has_channels) or not all(shape) or images.dtype.kind not in "uif":
        raise InputError(
            f"{images.name} is {images.dtype} of shape {shape}. Expected numbers of the shape "
            "(images, height, width), or (images, height, width, channels) with 1, 3 or 4 channels."
        )
    if labels.shape[:1] != shape[:1] or len(labels.shape) > 2 or not all(labels.shape):
        raise InputError(f"{labels.name} has the shape {labels.shape}, but there are {shape[0]:,} images.")


def _scale(array: _Array) -> int:
    """Return the factor that turns the values into bytes: 255 if they run from 0 to 1, and else 1."""
    is_float, start = array.dtype.kind == "f", array.file.tell()
    # Resizing and rounding take some values a little out of their range, and a hot pixel far out.
    edge = 1.5 if is_float else 1
    found = [(c.min(), c.max(), np.count_nonzero(c > edge), np.count_nonzero(c)) for c in array.chunks()]
    array.file.seek(start)
    lows, highs, beyond, lit = np.array(found, np.float64).T
    scale = 255 if beyond.sum() <= OUTLIERS * lit.sum() else 1
    low, high = lows.min(), highs.max()
    is_dim = is_float and high < 16  # As bytes, such values would keep only a few levels.
    if not (low * scale >= -2.55 and high <= 255.255) or (scale == 1 and is_dim):
        raise InputError(
            f"{array.name} has values from {low:g} to {high:g}. Give pixels "
            "from 0 to 255, or from 0 to 1: the recipe normalizes them."
        )
    return scale


def _pixels(array: _Array) -> np.ndarray:
    scale, flat = _scale(array), np.empty(math.prod(array.shape), np.uint8)
    for index, chunk in enumerate(array.chunks()):
        if scale > 1 or chunk.dtype != np.uint8:
            chunk = np.rint(chunk.astype(np.float32) * scale).clip(0, 255)
        flat[index * _CHUNK :][: len(chunk)] = chunk
    images = array.shaped(flat)
    if images.ndim == 3:
        return images[..., None]
    if images.shape[-1] == 4 and not np.ptp(images[..., :3], axis=(0, 1, 2)).any():
        # Ink of one colour on a transparent background: all of the drawing is in the fourth channel.
        return images[..., 3:] if images[0, 0, 0, :3].mean() > WHITE_INK else 255 - images[..., 3:]
    return images[..., :3] if images.shape[-1] in (1, 3, 4) else np.moveaxis(images, 1, -1)


def _labels(array: _Array, *, has_details: bool) -> tuple[list[str], np.ndarray]:
    """Return the distinct labels as text, and each image's index among them.

    With `has_details`, a row of numbers is a label and then other facts, as in QMNIST.
    """
    labels = array.shaped(np.concatenate(list(array.chunks()))).reshape(array.shape[0], -1)
    if has_details and labels.max() > 1:
        labels = labels[:, :1]
    if labels.shape[1] > 1:
        are_marks = labels.dtype.kind in "buif" and np.isin(labels, (0, 1)).all()
        if not (are_marks and (labels.sum(1) == 1).all()):
            raise InputError(
                f"{array.name} has {labels.shape[1]} labels for each image, and they are not one-hot."
            )
        labels = labels.argmax(1)
    distinct, places = np.unique(labels.ravel(), return_inverse=True)
    if distinct.dtype.kind in "SU":
        return list(map(os.fsdecode, distinct.tolist())), places
    if distinct.dtype.kind not in "buif" or not (np.isfinite(distinct).all() and (distinct % 1 == 0).all()):
        raise InputError(f"{array.name} holds labels that are neither whole numbers nor names.")
    return [str(int(each)) for each in distinct], places
