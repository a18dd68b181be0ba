"""A run folder in a bucket. The job works in a local copy, which it uploads after each save."""

import functools
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hvdtrain.checkpoint.files import unused_name
from hvdtrain.checkpoint.run_folder import RunFolder
from hvdtrain.errors import HvdtrainError, InputError

_EXTRAS = {"gs": "gcs", "gcs": "gcs", "s3": "s3"}
_WRITER = ".writer"


def is_remote(folder: object) -> bool:
    return "://" in str(folder)


def readable(folder: str) -> Path:
    """A run folder's local path, after a download if it lies in a bucket."""
    return mirror_of(folder).path if is_remote(folder) else Path(folder)


@functools.cache
def mirror_of(url: str) -> "Mirror":
    return Mirror(url)


class Mirror:
    def __init__(self, url: str) -> None:
        scheme, self.url = url.partition("://")[0].lower(), url.rstrip("/")
        if scheme not in _EXTRAS:
            raise InputError(f"{url} is no local folder, and hvdtrain knows only gs:// and s3://")
        try:
            import fsspec

            self._files, self._root = fsspec.url_to_fs(self.url, use_listings_cache=False)
        except ImportError:
            cure = f"pip install 'hvdtrain[{_EXTRAS[scheme]}]'"
            raise InputError(f"{url} needs another package: {cure}") from None
        self._temporary, self._writer = tempfile.TemporaryDirectory(prefix="hvdtrain-"), uuid.uuid4().hex
        self.path = Path(self._temporary.name, "run")
        own = {each.name for each in RunFolder(self.path).own_files()}
        with self._reaching():
            for remote in self._files.find(self._root):
                parts = Path(remote.removeprefix(f"{self._root}/")).parts
                if parts and parts[0] in own and ".." not in parts:
                    (local := self.path.joinpath(*parts)).parent.mkdir(parents=True, exist_ok=True)
                    self._files.get_file(remote, str(local))
        self._uploaded = _listing(self.path)
        for step in list(self.path.glob("checkpoints/**/step-*[0-9]")):
            if not (step / "manifest.json").exists():  # Its upload was cut short.
                shutil.rmtree(step)

    def claim(self) -> None:
        """A bucket has no locks. A later job takes over, and the earlier ends at its next save."""
        with self._reaching():
            self._files.pipe_file(f"{self._root}/{_WRITER}", self._writer.encode())

    def upload(self) -> None:
        """A manifest goes after its tensors, and the summary last. Only then is anything deleted."""
        with self._reaching():
            if self._files.cat_file(f"{self._root}/{_WRITER}").decode() != self._writer:
                raise HvdtrainError(f"a later job has taken over {self.url}, so this one ends")
            now = _listing(self.path)
            changed = [name for name, stamp in now.items() if self._uploaded.get(name) != stamp]
            changed.sort(key=lambda name: (name == "summary.json", name.endswith("manifest.json")))
            for name in changed:
                self._put(self.path / name, f"{self._root}/{name}")
            gone = self._uploaded.keys() - now.keys()
            for name in sorted(gone, key=lambda name: not name.endswith(".json")):
                self._files.rm_file(f"{self._root}/{name}")
            self._uploaded = now

    def keep_aside(self, aside: Path) -> str:
        """Store an old run that a restart has moved out of the local copy."""
        with self._reaching():
            suffix = unused_name(self._root, self._files.exists).removeprefix(self._root)
            for name in _listing(aside):
                self._put(aside / name, f"{self._root}{suffix}/{name}")
        return self.url + suffix

    def _put(self, path: Path, remote: str) -> None:
        if path.suffix in (".safetensors", ".keras"):
            self._files.put_file(str(path), remote)
        else:  # A table or a log may grow meanwhile.
            self._files.pipe_file(remote, path.read_bytes())

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except HvdtrainError:
            raise
        except Exception as error:  # Each cloud's library has errors of its own.
            raise HvdtrainError(f"cannot use {self.url}: {type(error).__name__}: {error}") from error


def _listing(folder: Path) -> dict[str, Any]:
    """Each file's size and time, but for those that are being written."""
    found = {path.relative_to(folder): path for path in folder.rglob("*") if path.is_file()}
    hidden = (".writer", ".partial", ".lock")
    return {
        str(name): (path.stat().st_size, path.stat().st_mtime_ns)
        for name, path in found.items()
        if not any(part.startswith(hidden) for part in name.parts)
    }
