"""Checkpoints on disk, in the format that docs/checkpoints.md describes."""

import hashlib
import json
import logging
import os
import re
import shutil
import uuid
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  Importing it adds bfloat16 to NumPy.
import numpy as np
import safetensors.numpy

from hvdtrain.checkpoint import migrate, names
from hvdtrain.checkpoint.files import file_checksum, sync, unused_name, with_retries, writing
from hvdtrain.checkpoint.names import FROZEN, MANIFEST
from hvdtrain.errors import InputError

log = logging.getLogger(__name__)

FORMAT_VERSION = 4
SHARED = "shared"

Arrays = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    #: Higher is better. None when this step was not evaluated.
    score: float | None
    #: Whatever else the caller needs to store, in a form that JSON can hold.
    info: dict[str, Any]
    #: The SHA-256 of each tensor file in its folder, by the name of that part of the checkpoint. The other
    #: ranks' parts are in those ranks' own folders, and may be missing.
    parts: dict[str, str]

    def read(self, part: str) -> dict[str, np.ndarray]:
        frozen = self.frozen_files() if part == SHARED else {}
        arrays = {name: safetensors.numpy.load_file(path)["value"] for name, path in frozen.items()}
        return arrays | safetensors.numpy.load_file(self._file(part))

    def frozen_files(self) -> dict[str, Path]:
        """Return each frozen weight's file. It is named after its checksum, and checkpoints share it."""
        folder = _root(self.path.parent) / FROZEN
        return {name: _file(folder, digest) for name, digest in self.info.get("frozen", {}).items()}

    def files(self) -> dict[Path, str]:
        """Return the tensor files that the checkpoint cannot do without, and the SHA-256 of each."""
        files = {_file(self.path, part): expected for part, expected in self.parts.items()}
        return files | {each: each.stem for each in self.frozen_files().values()}

    def has(self, part: str) -> bool:
        """Whether this host has the part, with the right checksum."""
        expected = self.parts.get(part) or self.info["per_rank"]["parts"].get(part)
        try:
            return file_checksum(self._file(part)) == expected
        except OSError:
            return False

    def _file(self, part: str) -> Path:
        if part in self.parts:
            return _file(self.path, part)
        return _file(self.path.parent / part, self.path.name)


class _Damaged(Exception):
    pass


class Store:
    """The checkpoints in one folder. One process writes them, but each rank writes its own `rank-N/`."""

    def __init__(
        self,
        folder: Path,
        scratch: Callable[[], Path] | None = None,
        fetch: Callable[[Collection[Path]], None] | None = None,
    ) -> None:
        """Every change passes through the folder that `scratch` returns, as `lease.py` explains.

        `fetch` downloads a checkpoint's files before they are read.
        """
        self.folder, self._scratch, self._fetch = folder, scratch or (lambda: folder), fetch

    def write(
        self, step: int, parts: Iterable[tuple[str, Arrays]], info: dict[str, Any], score: float | None
    ) -> None:
        final = self._path(step)
        scratch, unfinished = self._scratch() / f"{final.name}.new", final.with_name(f"{final.name}.partial")
        with writing(final):
            # If this marker stays, it tells the next run that a save failed.
            unfinished.mkdir(parents=True, exist_ok=True)
            scratch.mkdir(exist_ok=True)
            try:
                digests = {name: _write_part(_file(scratch, name), arrays) for name, arrays in parts}
                _write_manifest(scratch / MANIFEST, Checkpoint(scratch, step, score, info, digests))
                sync(scratch)
                _move_into_place(scratch, final)
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
            with suppress(OSError):
                unfinished.rmdir()
            sync(self.folder)

    def write_rank_part(self, step: int, part: str, arrays: Arrays) -> str:
        """Write a rank's part in that rank's folder, and return the checksum for the manifest."""
        (self.folder / part).mkdir(parents=True, exist_ok=True)
        digest = _write_part(_file(self.folder / part, self._path(step).name), arrays)
        sync(self.folder / part)
        return digest

    def write_frozen(self, arrays: Arrays) -> dict[str, str]:
        """Store each array that the run does not hold yet, and return the checksums, which name the files."""
        folder = _root(self.folder) / FROZEN
        digests: dict[str, str] = {}
        for name, array in arrays.items():
            content = safetensors.numpy.save({"value": np.asarray(array, order="C")})
            path = _file(folder, digests.setdefault(name, hashlib.sha256(content).hexdigest()))
            with writing(path):
                if not (path.exists() and file_checksum(path) == digests[name]):
                    folder.mkdir(parents=True, exist_ok=True)
                    (scratch := self._scratch() / path.name).write_bytes(content)
                    sync(scratch)
                    scratch.rename(path)
                    sync(folder)
        return digests

    def drop_weights(self, by: int) -> None:
        """Keep only the last checkpoint's history and scalars, as fit number `by` has continued from it."""
        with suppress(_Damaged):
            for old in map(_read_manifest, self._newest_first()[:1]):
                if "superseded_by" not in old.info:
                    scalars = {name: each for name, each in old.read(SHARED).items() if not each.shape}
                    per_rank = old.info["per_rank"] | {"bytes": 0}
                    info = old.info | {"superseded_by": by, "frozen": {}, "per_rank": per_rank}
                    self.write(old.step + 1, [(SHARED, scalars)], info, None)
                    _delete(old.path, self._scratch())

    def prune_frozen(self) -> None:
        root, used = _root(self.folder), set()
        if not (files := set(_matching(root, f"{FROZEN}/*", names.FROZEN_FILE))):
            return
        # A damaged checkpoint may yet be restored from a backup, so nothing is deleted while there is one.
        with suppress(_Damaged):
            for folder in (root, *root.glob("fit-*")):
                for path in Store(folder)._newest_first():
                    used |= set(_read_manifest(path).frozen_files().values())
            for path in files - used:
                path.rename(self._scratch() / path.name).unlink()

    def prune_rank_parts(self, parts: str, steps: list[int]) -> None:
        """In the ranks' folders that match the pattern `parts`, delete all files but those of `steps`."""
        with suppress(OSError):
            for path in _matching(self.folder, f"{parts}/step-*", names.RANK_FILE):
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
        """Update a checkpoint's score and info, as when its step has been evaluated."""
        scratch = self._scratch() / MANIFEST
        with suppress(_Damaged), writing(self._path(step)):  # It may have been deleted.
            old = _read_manifest(self._path(step))
            _write_manifest(scratch, Checkpoint(old.path, step, score, {**old.info, **info}, old.parts))
            scratch.replace(old.path / MANIFEST)
            sync(old.path)

    def prune(self, keep: int, *, keep_best: bool = True) -> None:
        """Delete all but the last `keep` checkpoints and the best."""
        scratch, paths = self._scratch(), self._newest_first()
        for path in set(paths[keep:]) - set(self._best_first()[: int(keep_best)]):
            with writing(path):
                _delete(path, scratch)

    def last(self) -> Checkpoint | None:
        """Return the newest intact checkpoint, or None if none was ever finished."""
        return self._first_intact(self._newest_first())

    def best(self) -> Checkpoint | None:
        return self._first_intact(list(dict.fromkeys(self._best_first() + self._newest_first())))

    def remove_failed_saves(self, resumed_step: int) -> None:
        """Delete what unfinished saves have left, and rename the damaged checkpoints after this step."""
        with writing(self.folder):
            for path in _matching(self.folder, "step-*", rf"{names.STEP}\.(partial|deleted)"):
                if path.suffix == ".partial":
                    message = "the save of %s did not finish; going on from step %d"
                    log.warning(message, path.stem, resumed_step)
                _delete(path, self._scratch())
            for path in self._newest_first():
                if _step(path) > resumed_step:
                    if (aside := path.with_name(f"{path.name}.damaged")).exists():
                        _delete(aside, self._scratch())
                    aside = Path(unused_name(aside)) if aside.exists() else aside
                    path.rename(self._scratch() / aside.name).rename(aside)

    def _path(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}"

    def _newest_first(self) -> list[Path]:
        paths = filter(names.own_files, _matching(self.folder, "step-*", names.STEP))
        return sorted(paths, key=_step, reverse=True)

    def _best_first(self) -> list[Path]:
        scores = {}
        for path in self._newest_first():
            with suppress(_Damaged):
                if (score := _read_manifest(path).score) is not None:
                    scores[path] = score
        return sorted(scores, key=scores.__getitem__, reverse=True)

    def _first_intact(self, paths: list[Path]) -> Checkpoint | None:
        problems: list[str] = []
        for path in paths:
            try:
                checkpoint = _read_manifest(path)
                if self._fetch:
                    self._fetch(checkpoint.files())
                _verify(checkpoint)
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


def _matching(folder: Path, glob: str, pattern: str) -> list[Path]:
    return [path for path in folder.glob(glob) if re.fullmatch(pattern, str(path.relative_to(folder)))]


def _move_into_place(written: Path, final: Path) -> None:
    """Rename a written checkpoint to `final`.

    If a script has put its own files in a folder of that name, move ours in one by one, the manifest last.
    """
    if not final.exists() or (final / MANIFEST).exists() or names.own_files(final):
        written.rename(final)  # This fails unless the name is free, so nothing is overwritten.
        return
    for path in sorted(written.iterdir(), key=lambda each: each.name == MANIFEST):
        path.rename(final / path.name)
    sync(final)


def _delete(path: Path, scratch: Path) -> None:
    """Delete a checkpoint's files, and its folder unless that also holds files of the user's."""
    own = names.own_files(path)
    if path.is_dir() and {each.name for each in own} >= set(os.listdir(path)):
        # The rename comes first, so that a kill halfway leaves nothing that looks like a checkpoint.
        # Errors are ignored because NFS keeps a file that is open elsewhere, and so its folder.
        shutil.rmtree(path.rename(scratch / f"{path.name}.{uuid.uuid4().hex}"), ignore_errors=True)
        return
    for each in own:
        each.rename(scratch / uuid.uuid4().hex).unlink()


def _root(folder: Path) -> Path:
    return folder.parent if folder.name.startswith("fit-") else folder


def _step(path: Path) -> int:
    return int(path.name.removeprefix("step-"))


def _file(folder: Path, part: str) -> Path:
    return folder / f"{part}.safetensors"


def _write_part(path: Path, arrays: Arrays) -> str:
    """Write the arrays without copying them in memory, and return the file's checksum."""
    path.touch()
    mode = path.stat().st_mode
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    try:
        safetensors.numpy.save_file(contiguous, path)
    except safetensors.SafetensorError as error:
        path.unlink(missing_ok=True)
        raise OSError(str(error).rpartition("I/O error: ")[2]) from error
    with suppress(OSError):
        path.chmod(mode)  # safetensors makes the file private, whatever the umask.
    sync(path)
    return file_checksum(path)


def _digest(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _write_manifest(path: Path, checkpoint: Checkpoint) -> None:
    content = {name: getattr(checkpoint, name) for name in ("step", "score", "parts", "info")}
    # The checksum must match the JSON as it is read back, where all keys are strings and may sort
    # differently.
    content = json.loads(json.dumps(content))
    manifest = {"format_version": FORMAT_VERSION, "sha256": _digest(content), **content}
    path.write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")
    sync(path)


def _read_manifest(path: Path) -> Checkpoint:
    try:
        content = json.loads(with_retries((path / MANIFEST).read_bytes))
        if (version := content.pop("format_version")) > FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {version}, and this hvdtrain reads up to {FORMAT_VERSION}: "
                "upgrade hvdtrain"
            )
        if content.pop("sha256") != _digest(content):
            raise _Damaged(f"{MANIFEST} fails its checksum")
        content["info"] = migrate.upgrade_info(version, content["step"], content["score"], content["info"])
        return Checkpoint(path=path, **content)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise _Damaged(f"{MANIFEST} cannot be read: {error}") from error


def _verify(checkpoint: Checkpoint) -> None:
    for path, expected in checkpoint.files().items():
        try:
            digest = file_checksum(path)
        except OSError as error:
            raise _Damaged(f"{path.name}: {error.strerror}") from error
        if digest != expected:
            raise _Damaged(f"{path.name} fails its checksum")
