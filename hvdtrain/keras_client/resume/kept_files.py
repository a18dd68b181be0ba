"""Copies of the files that a rerun changes or deletes. Those that it does not bring back are kept."""

import filecmp
import logging
import shutil
import sqlite3
import zipfile
from collections.abc import Callable
from contextlib import closing, suppress
from datetime import datetime
from pathlib import Path

log = logging.getLogger(__name__)

_MOST_NAMED = 5
#: SQLite's files beside a database. After a kill, the database is whole only with them.
_JOURNALS = ("-wal", "-journal")
_SQLITE_HEADER = b"SQLite format 3\0"


class KeptFiles:
    def __init__(self, folder: Path) -> None:
        """Each rerun has a folder in `folder`, in which a file lies under its whole path."""
        self._all, self._own = folder, folder / f"{datetime.now():%Y-%m-%d-%H%M%S.%f}"
        self._paths: set[Path] = set()

    def add(self, path: Path, *, is_unlinked: bool = False, is_database: bool = False) -> None:
        """Call this before the file changes. A full disk then stops the script, and the file is not lost.

        A file that `is_unlinked`, and not written to, needs only another name.
        """
        if path not in self._paths and path.is_file():
            self._paths.add(path)
            (copy := _within(self._own, path)).parent.mkdir(parents=True, exist_ok=True)
            if is_unlinked and path.stat().st_dev == copy.parent.stat().st_dev:
                with suppress(OSError):
                    copy.hardlink_to(path)
            if not copy.exists():
                shutil.copy2(path, copy)
            for suffix in _JOURNALS if is_database else ():
                with suppress(FileNotFoundError):
                    shutil.copy2(f"{path}{suffix}", f"{copy}{suffix}")

    def put_back(self, path: Path) -> None:
        """The copy may be that of an earlier rerun, which was killed before it came here."""
        copies = (_within(each, path) for each in sorted(self._all.glob("*"), reverse=True))
        if copy := next((each for each in copies if each.is_file()), None):
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(copy, path)

    def close(self, *, needless: Callable[[Path], bool]) -> None:
        """Drop each copy that is `needless` or holds nothing which its file lacks, and name the others."""
        paths, self._paths = sorted(self._paths), set()
        changed = [x for x in paths if not (needless(x) or _is_contained(_within(self._own, x), x))]
        for path in set(paths) - set(changed):
            for suffix in ("", *_JOURNALS):
                Path(f"{_within(self._own, path)}{suffix}").unlink(missing_ok=True)
        for folder in [*sorted(self._own.rglob("*"), reverse=True), self._own, self._all]:
            with suppress(OSError):
                folder.rmdir()
        if changed:
            names = [each.name for each in changed[:_MOST_NAMED]]
            names += [f"{len(changed) - _MOST_NAMED} more"] * (len(changed) > _MOST_NAMED)
            log.warning(
                "this rerun has changed %s. The earlier versions are in %s", ", ".join(names), self._own
            )


def _within(folder: Path, path: Path) -> Path:
    return folder / path.relative_to(path.anchor)


def _is_contained(old: Path, new: Path) -> bool:
    """Whether the new file is the old one, or goes on from it."""
    try:
        with old.open("rb") as earlier:
            is_database = earlier.read(len(_SQLITE_HEADER)) == _SQLITE_HEADER
        if is_database:
            return _rows_of(old) <= _rows_of(new)
        if filecmp.cmp(old, new, shallow=False):
            return True
        if new.suffix == ".keras":  # It also holds the time at which it was saved.
            with zipfile.ZipFile(old) as first, zipfile.ZipFile(new) as second:
                return first.getinfo("model.weights.h5").CRC == second.getinfo("model.weights.h5").CRC
        with old.open("rb") as earlier, new.open("rb") as later:
            return all(later.read(len(each)) == each for each in iter(lambda: earlier.read(1 << 20), b""))
    except (OSError, KeyError, zipfile.BadZipFile, sqlite3.Error):
        return False


def _rows_of(database: Path) -> set[int]:
    """Return a hash of each table's definition and of each row. A missing file is not created."""
    with closing(sqlite3.connect(f"{database.as_uri()}?mode=rw", uri=True)) as connection:
        return set(map(hash, connection.iterdump()))
