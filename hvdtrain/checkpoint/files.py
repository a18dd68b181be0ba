"""Atomic file writes, and checks of output paths."""

import errno
import hashlib
import itertools
import json
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from hvdtrain.errors import HvdtrainError, InputError

T = TypeVar("T")


def check_writable(paths: Mapping[str, str | None], *, folders: bool = False) -> None:
    """Before the work begins, refuse any output path that cannot be written. The keys are the flags."""
    for flag, given in paths.items():
        if given is not None:
            if "://" in given:
                raise InputError(f"{flag} takes a local path, not {given}")
            path = Path(given).absolute()
            existing = next(each for each in (path, *path.parents) if os.path.exists(each))
            if existing.is_dir() != (folders or existing != path) or not os.access(existing, os.W_OK):
                raise InputError(f"cannot write to {flag} {given}")


def unused_name(path: Path | str, exists: Callable[[str], bool] = os.path.exists) -> str:
    """The first free one of `PATH.old-1`, `PATH.old-2` and so on."""
    return next(name for number in itertools.count(1) if not exists(name := f"{path}.old-{number}"))


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some file systems cannot sync a folder.
        if not (error.errno in (errno.EINVAL, errno.ENOTSUP) and path.is_dir()):
            raise
    finally:
        os.close(descriptor)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an `OSError` in the block, as from a full disk, into an error that says what to do."""
    try:
        yield
    except OSError as error:
        raise HvdtrainError(
            f"cannot write {path}: {error.strerror or error}. Earlier checkpoints are untouched: "
            "fix the cause and run again, without a restart, to resume from the last one"
        ) from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path, which becomes `path` if the block succeeds."""
    scratch = path.with_name(f".partial-{path.name}")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            sync(scratch)
            scratch.replace(path)
            sync(path.parent)
        finally:
            scratch.unlink(missing_ok=True)


def write_json(path: Path, content: Any, indent: int | None = 2) -> None:
    with replacing(path) as scratch:
        scratch.write_text(json.dumps(content, indent=indent) + "\n", encoding="utf-8")


def file_checksum(path: Path) -> str:
    def read() -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    return with_retries(read)


def with_retries(read: Callable[[], T]) -> T:
    """Retry a read after a network file system's transient errors, which must not be taken for damage."""
    for pause in (0.1, 1, 3):
        try:
            return read()
        except OSError as error:
            if error.errno not in (errno.ESTALE, errno.EIO, errno.ETIMEDOUT, errno.EAGAIN):
                raise
        time.sleep(pause)
    return read()
