"""Whether a worker on another host reads the same files as rank 0 would."""

import os
import zlib
from collections.abc import Iterable
from typing import NamedTuple

#: This many bytes at each end of a file go into its checksum.
_SAMPLED = 1 << 16


class FileStamp(NamedTuple):
    path: str
    size: int
    modified: int
    checksum: int


def stamps_of(folder: str, paths: Iterable[str | bytes]) -> list[FileStamp]:
    """On a worker: describe these files, relative to rank 0's working `folder`. A missing one raises."""
    enter(folder)
    found = [(path, os.stat(path)) for path in map(os.fsdecode, paths) if "://" not in path]
    return [FileStamp(path, each.st_size, each.st_mtime_ns, _checksum(path)) for path, each in found]


def enter(folder: str) -> None:
    if os.path.isdir(folder):
        os.chdir(folder)


def first_difference(stamps: Iterable[FileStamp]) -> str | None:
    """On rank 0: name a file of which a worker has another version."""
    for stamp in stamps:
        try:
            own = os.stat(stamp.path)
            # A copy on another disk has a different modification time, so then the checksum decides.
            if own.st_size != stamp.size or (
                own.st_mtime_ns != stamp.modified and _checksum(stamp.path) != stamp.checksum
            ):
                return stamp.path
        except OSError:
            return stamp.path
    return None


def _checksum(path: str) -> int:
    with open(path, "rb") as file:
        head = file.read(_SAMPLED)
        file.seek(max(os.fstat(file.fileno()).st_size - _SAMPLED, len(head)))
        return zlib.crc32(file.read(_SAMPLED), zlib.crc32(head))
