"""TFRecord shards, ImageNet's or TFDS's. One scan checks them, and finds where each image lies."""

import os
import re
import struct
from collections.abc import Iterator
from typing import BinaryIO

import google_crc32c
import numpy as np
from tqdm import tqdm

from hvdtrain.data.index import MAX_CLASSES, Dataset, Examples
from hvdtrain.data.readers.folder import Folder
from hvdtrain.data.stores import FilesBuilder, Packing
from hvdtrain.errors import InputError

_SHARD = re.compile(
    r"(?:.*[_.-])?(train|validation|val|test)(?:[_.-].*?)??(?:[_-]\d+-of-(\d+)(?:\.tfrecords?)?|\.tfrecords?)",
    re.IGNORECASE,
)
_HEADER = struct.Struct("<Q4x")
_CHECKSUM_BYTES, _MASK = 4, 0xA282EAD8
_IMAGES, _LABELS = (b"image/encoded", b"image"), (b"image/class/label", b"label")
_CLASS_NAMES = (b"image/class/synset", b"image/class/text")
_VARINT, _BYTES = 0, 2
_LONGEST_TEXT, _CHUNK = 1024, 1 << 20


def read(folder: Folder) -> Dataset | None:
    shards = _find_shards(folder)
    if "train" not in shards and shards and folder.options.scoring:
        shards = {"train": shards[_validation_split(shards)]}
    if "train" not in shards:
        return None
    names: dict[int, str] = {}
    files, labels = _scan(folder, shards["train"], names, range(MAX_CLASSES)).finish()
    if not len(labels):
        raise InputError(f"The training shards in {folder.root} hold no records.")
    # ImageNet's shards keep label 0 for a background class, which has no images.
    known = range(min(1, int(labels.min())), int(labels.max()) + 1)
    train = Examples.of(files, labels - known.start)
    val_shards = shards.get(_validation_split(shards), [])
    files, labels = _scan(folder, val_shards * folder.options.validation, {}, known).finish()
    classes = tuple(names.get(label) or str(label) for label in known)
    val = Examples.of(files, labels - known.start)
    return Dataset("TFRecords", classes, train, val, val_is_test=_validation_split(shards) == "test")


def _validation_split(shards: dict[str, list[str]]) -> str:
    return next((name for name in ("validation", "val") if name in shards), "test")


def _find_shards(folder: Folder) -> dict[str, list[str]]:
    shards: dict[str, list[str]] = {}
    promised: dict[str, int] = {}
    for place in ("", *filter(None, (folder.find_folder([name]) for name in ("train", "validation", "val")))):
        for name in folder.list(place)[1]:
            if match := _SHARD.fullmatch(name):
                shards.setdefault(match[1].lower(), []).append(os.path.join(place, name))
                promised[match[1].lower()] = int(match[2] or 0)
    for split, count in promised.items():
        if len(shards[split]) < count and (split == "train" or split == _validation_split(shards)):
            raise InputError(
                f"{folder.root} has only {len(shards[split]):,} of {count:,} {split} shards. Copy the "
                f"others, or rename these to {split}-N.tfrecord if they are all that you mean to use."
            )
    return shards


def _scan(folder: Folder, shards: list[str], names: dict[int, str], known: range) -> FilesBuilder:
    files = FilesBuilder(folder.root)
    for shard in tqdm(shards, "Indexing", unit="shard", delay=2, leave=False, disable=None):
        path, archive = folder.watch(shard), files.archive_number(shard)
        labels, spans = [], []
        with open(path, "rb", buffering=4096) as file:
            size = os.fstat(file.fileno()).st_size
            position = number = 0
            while position < size:
                number += 1
                try:
                    position, image, label, name = _read_record(file, position, size, names)
                except (ValueError, IndexError, struct.error) as error:
                    reason = error if isinstance(error, ValueError) else "the file ends inside it"
                    raise InputError(
                        f"{path}, record {number}: {reason}. Shards must be whole and not compressed."
                    ) from error
                if label not in known:
                    span = f"{known.start} to {known.stop - 1:,}"
                    raise InputError(f"{path}, record {number}: the label {label} is not from {span}.")
                names.setdefault(label, name)
                labels.append(label)
                spans.append((archive, image.start, len(image), Packing.PLAIN))
        files.extend([f"{shard}#{record + 1}" for record in range(number)], labels, np.array(spans))
    return files


def _read_record(file: BinaryIO, start: int, size: int, names: dict[int, str]) -> tuple[int, range, int, str]:
    """Return where a record ends, where its image lies, its label and, for a new label, its class's name."""
    file.seek(start)
    (length,) = _HEADER.unpack(file.read(_HEADER.size))
    body = range(start + _HEADER.size, start + _HEADER.size + length)
    if body.stop + _CHECKSUM_BYTES > size:
        raise ValueError("the file ends inside it")
    checksum = 0
    for position in range(body.start, body.stop, _CHUNK):
        checksum = google_crc32c.extend(checksum, file.read(min(_CHUNK, body.stop - position)))
    if file.read(_CHECKSUM_BYTES) != struct.pack("<I", ((checksum >> 15 | checksum << 17) + _MASK) % 2**32):
        raise ValueError("it fails its checksum")
    # An Example holds Features, which holds a (key, Feature) entry per feature.
    features = {}
    for message in _fields(file, body):
        for entry in _fields(file, message):
            key, feature = _key_and_feature(file, entry)
            features[key] = feature
    images, labels = ([features[key] for key in keys if key in features] for keys in (_IMAGES, _LABELS))
    if not (images and labels):
        raise ValueError("it lacks image/encoded or image/class/label, and has no image and label either")
    image, value = _first_value(file, images[0]), _first_value(file, labels[0])
    file.seek(value.start)
    label = _varint(file) if value else -1
    label -= (label >= 2**63) * 2**64
    name = ""
    if label not in names and (named := [features[key] for key in _CLASS_NAMES if key in features]):
        name = _text(file, _first_value(file, named[0])).decode(errors="replace")
    return body.stop + _CHECKSUM_BYTES, image, label, name


def _key_and_feature(file: BinaryIO, entry: range) -> tuple[bytes, range]:
    fields = _fields(file, entry)
    key = _text(file, next(fields, range(0)))
    return key, next(fields, range(0))


def _first_value(file: BinaryIO, feature: range) -> range:
    return next((value for values in _fields(file, feature) for value in _fields(file, values)), range(0))


def _fields(file: BinaryIO, message: range) -> Iterator[range]:
    """Yield where the value of each field of a protobuf message lies."""
    position = message.start
    while position < message.stop:
        file.seek(position)
        kind = file.read(1)[0] & 7
        value = _varint(file)
        after = file.tell()
        span = range(position + 1, after) if kind == _VARINT else range(after, after + value)
        if kind not in (_VARINT, _BYTES) or span.stop > message.stop:
            raise ValueError("it is not a tf.train.Example")
        yield span
        position = span.stop


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = file.read(1)[0]
        value |= (byte & 127) << shift
        if byte < 128:
            return value
    raise ValueError("it is not a tf.train.Example")


def _text(file: BinaryIO, span: range) -> bytes:
    file.seek(span.start)
    return file.read(min(len(span), _LONGEST_TEXT))
