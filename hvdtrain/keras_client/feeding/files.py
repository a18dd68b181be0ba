"""Whether a worker on another host reads the same files as rank 0 would."""

import functools
import os
import zlib
from collections.abc import Iterable
from typing import NamedTuple

#: A larger file has no checksum, and counts as the same only if its modification time is.
_MOST_BYTES = 1 << 26


class FileStamp(NamedTuple):
    path: str
    size: int
    modified: int
    checksum: int | None


def stamps_of(folder: str, paths: Iterable[str | bytes]) -> list[FileStamp]:
    """On a worker: describe these files, relative to rank 0's working `folder`. A missing one raises."""
    enter(folder)
    found = [(path, os.stat(path)) for path in map(os.fsdecode, paths) if "://" not in path]
    return [FileStamp(path, each.st_size, each.st_mtime_ns, _checksum(path, each)) for path, each in found]


def enter(folder: str) -> None:
    if os.path.isdir(folder):
        os.chdir(folder)


def first_difference(stamps: Iterable[FileStamp]) -> str | None:
    """On rank 0: name a file of which a worker has another version."""
    for stamp in stamps:
        try:
            own = os.stat(stamp.path)
            # A copy on another disk has a different modification time, so then the checksum decides.
            is_same = own.st_size == stamp.size and (
                own.st_mtime_ns == stamp.modified
                or (stamp.checksum is not None and _checksum(stamp.path, own) == stamp.checksum)
            )
            if not is_same:
                return stamp.path
        except OSError:
            return stamp.path
    return None


def _checksum(path: str, status: os.stat_result) -> int | None:
    return _read(os.path.abspath(path), status.st_mtime_ns) if status.st_size <= _MOST_BYTES else None


@functools.lru_cache(1 << 16)
def _read(path: str, modified: int) -> int:
    """A PyDataset may open one file for every batch, so each version of it is read only once."""
    with open(path, "rb") as file:
        return zlib.crc32(file.read())
