"""A zip archive's directory in flat arrays. zipfile keeps an object per member, too much for ImageNet."""

from __future__ import annotations

import os
import struct
from array import array
from typing import BinaryIO
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile

import numpy as np

from hvdtrain.data.stores import Packing

# The records of PKWARE's format, reduced to the fields used here.
_END = struct.Struct("<4s8xII2x")
_END64 = struct.Struct("<4s36xQQ")
_END64_LOCATOR = struct.Struct("<4s16x")
_ENTRY = struct.Struct("<4s4xHH8xIIHHH8xI")
_EXTRA = struct.Struct("<HH")
_LONGEST_COMMENT = 0xFFFF
_IN_ZIP64 = 0xFFFFFFFF
_ENCRYPTED = 1
_PACKINGS = {ZIP_STORED: int(Packing.ZIP_STORED), ZIP_DEFLATED: int(Packing.ZIP_DEFLATED)}


class ZipDirectory:
    """Finds a member by a 64-bit hash of its name. Raises `BadZipFile` for an archive it cannot serve."""

    def __init__(self, path: str) -> None:
        hashes, self._spans = array("q"), array("q")
        with open(path, "rb") as file:
            try:
                self._read(file, hashes)
            except struct.error as error:
                raise BadZipFile("its directory is damaged") from error
        self._order = np.argsort(hashes)
        self._hashes = np.asarray(hashes)[self._order]

    def find(self, members: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return which members are there, and the offset, length and packing of those."""
        rows = self._rows(members, "utf-8")
        if (rows < 0).any():  # Windows writes names in its console's code page.
            rows = np.where(rows < 0, self._rows(members, "cp437"), rows)
        return rows >= 0, np.asarray(self._spans).reshape(-1, 3)[rows[rows >= 0]]

    def _rows(self, members: list[str], encoding: str) -> np.ndarray:
        keys = np.array([hash(member.encode(encoding, "replace")) for member in members], np.int64)
        if not len(self._hashes):
            return np.full(len(keys), -1)
        places = np.searchsorted(self._hashes, keys) % len(self._hashes)
        return np.where(self._hashes[places] == keys, self._order[places], -1)

    def _read(self, file: BinaryIO, hashes: array[int]) -> None:
        start, left = _locate(file)
        file.seek(start)
        while left > 0:
            magic, flags, method, packed, size, name, extra, comment, offset = _ENTRY.unpack(
                file.read(_ENTRY.size)
            )
            if magic != b"PK\x01\x02":
                raise BadZipFile("its directory is damaged")
            if method not in _PACKINGS or flags & _ENCRYPTED:
                raise BadZipFile("its members must be stored or deflated, with no password")
            tail = file.read(name + extra + comment)
            if _IN_ZIP64 in (packed, offset):
                _, packed, offset = _widen(tail[name : name + extra], size, packed, offset)
            hashes.append(hash(tail[:name].replace(b"\\", b"/")))
            self._spans.extend((offset, packed, _PACKINGS[method]))
            left -= _ENTRY.size + len(tail)


def _locate(file: BinaryIO) -> tuple[int, int]:
    """Return the directory's offset and length."""
    size = file.seek(0, os.SEEK_END)
    file.seek(max(0, size - _LONGEST_COMMENT - _END.size - _END64_LOCATOR.size - _END64.size))
    tail = file.read()
    end = tail.rfind(b"PK\x05\x06")
    if end < 0:
        raise BadZipFile("it is truncated, or is not a zip archive")
    locator = end - _END64_LOCATOR.size
    if locator >= _END64.size and tail.startswith(b"PK\x06\x07", locator):
        _, length, start = _END64.unpack_from(tail, locator - _END64.size)
    else:
        _, length, start = _END.unpack_from(tail, end)
    if start + length > size:
        raise BadZipFile("its directory is damaged")
    return start, length


def _widen(extra: bytes, *values: int) -> list[int]:
    """Replace the values that overflowed 32 bits with those in the Zip64 field."""
    position = 0
    while (field := _EXTRA.unpack_from(extra, position))[0] != 1:
        position += _EXTRA.size + field[1]
    wide = list(struct.unpack_from(f"<{values.count(_IN_ZIP64)}q", extra, position + _EXTRA.size))
    return [wide.pop(0) if value == _IN_ZIP64 else value for value in values]
