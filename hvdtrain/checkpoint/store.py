"""Checkpoints on disk, in the format that docs/checkpoints.md describes."""

import hashlib
import json
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from hvdtrain.checkpoint import migrate
from hvdtrain.checkpoint.files import sync, writing
from hvdtrain.errors import InputError

log = logging.getLogger(__name__)

FORMAT_VERSION = 3
_MANIFEST = "manifest.json"

Arrays = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    #: Higher is better. None when this step was not evaluated.
    score: float | None
    #: Whatever the saver needs besides arrays, as JSON.
    info: dict[str, Any]
    #: The SHA-256 of each file in its folder, by the part's name. Other parts lie apart, and may be missing.
    parts: dict[str, str]

    def read(self, part: str) -> dict[str, np.ndarray]:
        return safetensors.numpy.load_file(self._file(part))

    def has(self, part: str) -> bool:
        """Whether this host has the part, as it was written."""
        expected = self.parts.get(part) or self.info["per_rank"]["parts"].get(part)
        try:
            return _checksum(self._file(part)) == expected
        except OSError:
            return False

    def _file(self, part: str) -> Path:
        return (
            _file(self.path, part) if part in self.parts else _file(self.path.parent / part, self.path.name)
        )


class _Damaged(Exception):
    pass


class Store:
    """The checkpoints in one folder. Only one process may write to it, but for the parts that lie apart."""

    def __init__(self, folder: Path, scratch: Callable[[], Path] | None = None) -> None:
        """Every change passes through the folder that `scratch` returns, so taking that away ends them."""
        self.folder, self._scratch = folder, scratch or (lambda: folder)

    def write(
        self, step: int, parts: Iterable[tuple[str, Arrays]], info: dict[str, Any], score: float | None
    ) -> None:
        final = self._path(step)
        scratch, unfinished = self._scratch() / f"{final.name}.new", final.with_name(f"{final.name}.partial")
        with writing(final):
            unfinished.mkdir(parents=True, exist_ok=True)  # It tells the next run that a save failed.
            scratch.mkdir(exist_ok=True)
            try:
                digests = {name: _write_part(_file(scratch, name), arrays) for name, arrays in parts}
                _write_manifest(scratch / _MANIFEST, Checkpoint(scratch, step, score, info, digests))
                sync(scratch)
                scratch.rename(final)
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
            with suppress(OSError):
                unfinished.rmdir()
            sync(self.folder)

    def write_apart(self, step: int, part: str, arrays: Arrays) -> str:
        """Write a part in a folder of its own, and return the checksum that the manifest must give for it."""
        (self.folder / part).mkdir(parents=True, exist_ok=True)
        digest = _write_part(_file(self.folder / part, self._path(step).name), arrays)
        sync(self.folder / part)
        return digest

    def prune_apart(self, parts: str, steps: list[int]) -> None:
        """Of the parts that match a pattern, delete all but those of these steps."""
        with suppress(OSError):
            for path in self.folder.glob(f"{parts}/step-*.safetensors"):
                if path.stem not in {self._path(step).name for step in steps}:
                    path.unlink(missing_ok=True)

    def newest_info(self) -> dict[str, Any]:
        for path in self._newest_first():
            with suppress(_Damaged):
                return _read_manifest(path).info
        return {}

    def steps(self) -> list[int]:
        return list(map(_step, self._newest_first()))

    def amend(self, step: int, info: dict[str, Any], score: float | None) -> None:
        """Update what a checkpoint says about itself, as when its step has been evaluated."""
        scratch = self._scratch() / _MANIFEST
        with suppress(_Damaged), writing(self._path(step)):  # It may have been deleted.
            old = _read_manifest(self._path(step))
            _write_manifest(scratch, Checkpoint(old.path, step, score, {**old.info, **info}, old.parts))
            scratch.replace(old.path / _MANIFEST)
            sync(old.path)

    def prune(self, keep: int) -> None:
        """Delete all but the last `keep` checkpoints and the best."""
        scratch, paths = self._scratch(), self._newest_first()
        for path in set(paths[keep:]) - set(self._best_first()[:1]):
            with writing(path):
                # Renamed first, so that a kill halfway leaves nothing that looks like a checkpoint.
                shutil.rmtree(path.rename(scratch / f"{path.name}.deleted"))

    def last(self) -> Checkpoint | None:
        """The newest checkpoint that is whole, or None if none was ever finished."""
        return self._first_whole(self._newest_first())

    def best(self) -> Checkpoint | None:
        return self._first_whole(list(dict.fromkeys(self._best_first() + self._newest_first())))

    def tidy(self, resumed_step: int) -> None:
        """Clear the way for saves after `resumed_step`."""
        with writing(self.folder):
            for path in self.folder.glob("step-*.partial"):
                log.warning("the save of %s did not finish; going on from step %d", path.stem, resumed_step)
                shutil.rmtree(path)
            for path in self.folder.glob("step-*.deleted"):
                shutil.rmtree(path)
            for path in self._newest_first():
                if _step(path) > resumed_step:
                    aside = path.with_name(f"{path.name}.damaged")
                    shutil.rmtree(aside, ignore_errors=True)
                    path.rename(self._scratch() / aside.name).rename(aside)

    def _path(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}"

    def _newest_first(self) -> list[Path]:
        paths = [path for path in self.folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
        return sorted(paths, key=_step, reverse=True)

    def _best_first(self) -> list[Path]:
        scores = {}
        for path in self._newest_first():
            try:
                if (score := _read_manifest(path).score) is not None:
                    scores[path] = score
            except _Damaged:
                continue
        return sorted(scores, key=scores.__getitem__, reverse=True)

    def _first_whole(self, paths: list[Path]) -> Checkpoint | None:
        problems: list[str] = []
        for path in paths:
            try:
                checkpoint = _verified(_read_manifest(path))
            except _Damaged as error:
                problems.append(f"{path} is damaged ({error})")
                continue
            for problem in problems:
                log.warning("%s; using %s instead", problem, path.name)
            return checkpoint
        if problems:
            raise InputError(
                f"no checkpoint is usable: {'; '.join(problems)}. "
                "Restore one from a backup, or start afresh, with a restart or in another folder"
            )
        return None


def _step(path: Path) -> int:
    return int(path.name.removeprefix("step-"))


def _file(folder: Path, part: str) -> Path:
    return folder / f"{part}.safetensors"


def _write_part(path: Path, arrays: Arrays) -> str:
    content = safetensors.numpy.save({name: np.asarray(array, order="C") for name, array in arrays.items()})
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    return hashlib.sha256(content).hexdigest()


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _digest(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _write_manifest(path: Path, checkpoint: Checkpoint) -> None:
    content = {name: getattr(checkpoint, name) for name in ("step", "score", "parts", "info")}
    content = json.loads(json.dumps(content))  # As it will be read: keys become text, which sorts otherwise.
    manifest = {"format_version": FORMAT_VERSION, "sha256": _digest(content), **content}
    path.write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")
    sync(path)


def _read_manifest(path: Path) -> Checkpoint:
    try:
        content = json.loads((path / _MANIFEST).read_bytes())
        if (version := content.pop("format_version")) > FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {version}, and this hvdtrain reads up to {FORMAT_VERSION}: "
                "upgrade hvdtrain"
            )
        if content.pop("sha256") != _digest(content):
            raise _Damaged(f"{_MANIFEST} fails its checksum")
        content["info"] = migrate.upgrade_info(version, content["step"], content["score"], content["info"])
        return Checkpoint(path=path, **content)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise _Damaged(f"{_MANIFEST} cannot be read: {error}") from error


def _verified(checkpoint: Checkpoint) -> Checkpoint:
    for part, expected in checkpoint.parts.items():
        path = _file(checkpoint.path, part)
        try:
            digest = _checksum(path)
        except OSError as error:
            raise _Damaged(f"{path.name}: {error.strerror}") from error
        if digest != expected:
            raise _Damaged(f"{path.name} fails its checksum")
    return checkpoint
