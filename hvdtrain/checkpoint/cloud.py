"""A run folder in a bucket. The job works in a local copy, which it uploads after each save."""

import functools
import logging
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hvdtrain.checkpoint import heartbeat, names
from hvdtrain.checkpoint.files import unused_name
from hvdtrain.checkpoint.lease import Launch
from hvdtrain.checkpoint.run_folder import RunFolder
from hvdtrain.checkpoint.temporary import TemporaryFolder
from hvdtrain.errors import HvdtrainError, InputError

log = logging.getLogger(__name__)

#: How often a job rewrites its heartbeat. Each write costs a request.
BEAT_SECONDS = 10.0
#: How long a job that has ended waits for the bucket, and its pause between attempts.
OUTAGE_SECONDS, RETRY_SECONDS = 900.0, 5.0
_WARN_EVERY_SECONDS = 600.0
_EXTRAS = {"gs": "gcs", "gcs": "gcs", "s3": "s3"}
#: These objects name the job that may write, and show that it is still running.
_WRITER, _HEARTBEAT = ".writer", ".heartbeat"


class BucketError(HvdtrainError):
    """A request to the bucket has failed, after the cloud library's own retries."""


def is_remote(folder: object) -> bool:
    return "://" in str(folder)


def readable(folder: str) -> Path:
    """Return a run folder's local path. For a bucket, that is a copy of only its CSV and JSON files."""
    if not is_remote(folder):
        return Path(folder)
    mirror_of(folder).download_records()
    return mirror_of(folder).path


@functools.cache
def mirror_of(url: str) -> "Mirror":
    return Mirror(url)


class Mirror:
    """The local copy of a run folder in a bucket.

    A job that trains calls `open`, then `claim` once it knows that it will not be refused, `upload` after
    each save, and `close`. Until `claim`, it leaves the bucket as it is.
    """

    def __init__(self, url: str) -> None:
        scheme, self.url = url.partition("://")[0].lower(), url.rstrip("/")
        if scheme not in _EXTRAS:
            raise InputError(f"{url} is not a local folder, and hvdtrain knows only gs:// and s3://")
        try:
            import fsspec

            self._files, self._root = fsspec.url_to_fs(self.url, use_listings_cache=False)
        except ImportError:
            cure = f"pip install 'hvdtrain[{_EXTRAS[scheme]}]'"
            raise InputError(f"{url} needs another package: {cure}") from None
        self._temporary, self._launch = TemporaryFolder(), Launch.current()
        self._writer = f"{self._launch.name} {uuid.uuid4().hex}"
        self.path = self._temporary.path / "run"
        #: The writer and the files that `open` found in the bucket.
        self._opened: tuple[str, dict[str, int]] | None = None
        self._has_records = self._has_claimed = False
        #: The size and modification time that each local file had when it was uploaded.
        self._uploaded: dict[str, tuple[int, int]] = {}
        self._stop_beating: Callable[[], None] | None = None
        #: When the user was last warned of an outage that still lasts.
        self._warned: float | None = None

    def download_records(self) -> None:
        """Download the files that describe the run, which are small."""
        if not (self._has_records or self._opened):
            with self._bucket_errors():
                self._download([name for name in self._list() if name.endswith((".json", ".csv"))])
            self._has_records = True

    def fetch(self, paths: Collection[Path]) -> None:
        """Download those of these files that the local copy lacks."""
        with self._bucket_errors():
            self._download([str(path.relative_to(self.path)) for path in paths if not path.exists()])

    def open(self) -> None:
        """Download the run in order to continue it. Raise `BlockingIOError` if another job is running it."""
        if self._opened:
            return
        with self._bucket_errors():
            writer = self._read(_WRITER)
            order = self._launch.compare(writer.partition(" ")[0])
            is_in_use = order > 0 or (order == 0 and heartbeat.is_alive(self._read_heartbeat, BEAT_SECONDS))
            # Take over at once: an earlier launch of this job may be cut off from us, but still saving.
            if order < 0:
                self._write(_WRITER, writer := self._writer)
        if is_in_use:
            raise BlockingIOError
        with self._bucket_errors():
            shutil.rmtree(self.path, ignore_errors=True)
            self._download(listed := self._list())
        self._opened, self._uploaded = (writer, listed), _local_files(self.path)
        for step in list(self.path.glob("checkpoints/**/step-*[0-9]")):
            if not (step / names.MANIFEST).exists():  # Its upload was cut short.
                shutil.rmtree(step)

    def claim(self) -> None:
        """Become the run's writer. Raise `BlockingIOError` if another job has written since `open`."""
        if not self._has_claimed:
            assert self._opened
            with self._bucket_errors():
                writer, listed = self._opened
                is_ours = writer == self._writer
                is_unchanged = self._read(_WRITER) == writer and (is_ours or self._list() == listed)
                if is_unchanged:
                    self._write(_HEARTBEAT, heartbeat.beat())
                    self._write(_WRITER, self._writer)
            if not is_unchanged:
                raise BlockingIOError
            self._has_claimed = True
        self._stop_beating = self._stop_beating or self._start_beating()

    def upload(self) -> None:
        """Bring the bucket up to date. If it cannot be reached, keep the local copy until it can."""
        try:
            self._synchronize()
        except BucketError as error:
            self._temporary.keep()
            if self._warned is None or time.monotonic() - self._warned > _WARN_EVERY_SECONDS:
                self._warned = time.monotonic()
                log.warning("%s. The run is safe in %s, and the upload will be tried again", error, self.path)

    def flush(self) -> None:
        """Bring the bucket up to date, and wait out an outage. If it lasts, raise."""
        give_up = time.monotonic() + OUTAGE_SECONDS
        self.upload()
        while self._warned is not None:
            time.sleep(RETRY_SECONDS)
            try:
                self._synchronize()
            except BucketError as error:
                if time.monotonic() > give_up:
                    raise BucketError(
                        f"{error}. The run is kept in {self.path}: copy it to the bucket, or give that "
                        "folder as the output folder"
                    ) from error

    def close(self) -> None:
        """Let the next job start without waiting to see whether this one is alive."""
        if self._stop_beating:
            self._stop_beating()
            self._stop_beating = None
            with suppress(BucketError), self._bucket_errors():
                if self._read(_WRITER) == self._writer:
                    self._delete(_HEARTBEAT)

    def keep_aside(self, aside: Path) -> str:
        """Upload an old run that a restart has moved out of the local copy, and return its URL.

        It goes beside the run folder, or inside it if the run folder is a whole bucket or the job may write
        nowhere else.
        """
        with self._bucket_errors():
            if "/" in self._root:
                with suppress(PermissionError):
                    return self._upload_as(aside, unused_name(self._root, self._files.exists))
            return self._upload_as(aside, unused_name(f"{self._root}/run", self._files.exists))

    def _upload_as(self, folder: Path, remote: str) -> str:
        for name in _local_files(folder):
            self._put(folder / name, f"{remote}/{name}")
        return self.url + remote.removeprefix(self._root)

    def _synchronize(self) -> None:
        """Upload each manifest after its tensors, and the summary last. Only then delete anything."""
        with self._bucket_errors():
            if not (writer := self._read(_WRITER)):  # The folder was deleted, so all of it is sent again.
                self._uploaded = dict.fromkeys(self._uploaded, (-1, -1))
                self._write(_WRITER, self._writer)
            elif writer != self._writer:
                raise HvdtrainError(f"a later job has taken over {self.url}, so this one ends")
            now = _local_files(self.path)
            changed = [name for name, stamp in now.items() if self._uploaded.get(name) != stamp]
            for name in sorted(changed, key=lambda name: (name == "summary.json", _is_manifest(name))):
                self._uploaded[name] = (-1, -1)  # A request that fails may still have created the object.
                self._put(self.path / name, f"{self._root}/{name}")
                self._uploaded[name] = now[name]
            for name in sorted(self._uploaded.keys() - now.keys(), key=lambda name: not _is_manifest(name)):
                self._delete(name)
                del self._uploaded[name]
        if self._warned is not None:
            self._warned = None
            self._temporary.stop_keeping()
            log.info("%s can be reached again, and is up to date", self.url)

    def _start_beating(self) -> Callable[[], None]:
        stopped = threading.Event()

        def keep_beating() -> None:
            while not stopped.wait(BEAT_SECONDS):
                with suppress(BucketError), self._bucket_errors():
                    self._write(_HEARTBEAT, heartbeat.beat())

        threading.Thread(target=keep_beating, daemon=True).start()
        return stopped.set

    def _list(self) -> dict[str, int]:
        """Return the size of each of the run's own files in the bucket."""
        own = {each.name for each in RunFolder(self.path).own_files()}
        listed = {}
        for remote, details in self._files.find(self._root, detail=True).items():
            name = remote.removeprefix(f"{self._root}/")
            top, _, rest = name.partition("/")
            # Consoles and mounts mark a folder with an empty object, whose name may end in a slash.
            is_file = details["size"] and not {"", ".."} & set(name.split("/"))
            if is_file and top in own and (top != "checkpoints" or names.STORED_FILE.fullmatch(rest)):
                listed[name] = details["size"]
        return listed

    def _download(self, wanted: Collection[str]) -> None:
        for name in wanted:
            (local := self.path / name).parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):  # A job that is running may have pruned it.
                self._files.get_file(f"{self._root}/{name}", str(local))

    def _read_heartbeat(self) -> str:
        return self._read(_HEARTBEAT)

    def _read(self, name: str) -> str:
        try:
            return self._files.cat_file(f"{self._root}/{name}").decode(errors="replace")
        except FileNotFoundError:
            return ""

    def _write(self, name: str, text: str) -> None:
        self._files.pipe_file(f"{self._root}/{name}", text.encode())

    def _delete(self, name: str) -> None:
        with suppress(FileNotFoundError):  # Unlike S3, GCS reports an object that is already gone.
            self._files.rm_file(f"{self._root}/{name}")

    def _put(self, path: Path, remote: str) -> None:
        if path.suffix in (".safetensors", ".keras", ".h5"):
            self._files.put_file(str(path), remote)
        else:  # A table or a log may grow during the upload, so it is read first.
            self._files.pipe_file(remote, path.read_bytes())

    @contextmanager
    def _bucket_errors(self) -> Iterator[None]:
        try:
            yield
        except HvdtrainError:
            raise
        except Exception as error:  # Each cloud's library has errors of its own.
            raise BucketError(f"cannot use {self.url}: {type(error).__name__}: {error}") from error


def _is_manifest(name: str) -> bool:
    return name.endswith(names.MANIFEST)


def _local_files(folder: Path) -> dict[str, tuple[int, int]]:
    """Return each file's size and time, leaving out the files that are being written."""
    found = {path.relative_to(folder): path for path in folder.rglob("*") if path.is_file()}
    hidden = (".writer", ".partial", ".lock")
    return {
        str(name): (path.stat().st_size, path.stat().st_mtime_ns)
        for name, path in found.items()
        if not any(part.startswith(hidden) for part in name.parts)
    }
