"""The data folder as a reader sees it. It records a stamp of each path read, to detect a stale index."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from hvdtrain.data.images import is_image_name
from hvdtrain.errors import InputError

#: Size, time of last change and inode; None for a path that does not exist.
Stamp = tuple[int, int, int] | None

#: Files that often lie beside images. Any other file that is not a readable image is counted in a warning.
_BESIDE = re.compile(
    r"(readme|licen[cs]e).*|.*\.(txt|[ct]sv|jsonl?|xml|ya?ml|md|html?|ini|db|log|py|ipynb|sh|zip|tar|t(ar\.)?gz)",
    re.IGNORECASE,
)
_CLUTTER = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")


class ReadOptions(NamedTuple):
    """The flags that affect how the data is read."""

    config_dir: str | None = None
    #: A title or a number from 1.
    image_column: str | None = None
    label_column: str | None = None
    #: False under `--val-split`, when the data's own validation set is not looked at.
    validation: bool = True
    #: True for `evaluate`. The data may then lack a training set, and the held-out set takes its place.
    scoring: bool = False


def stamp(path: str) -> Stamp:
    try:
        status = os.stat(path)
    except OSError:
        return None
    # ctime, because `cp -p` and `rsync -a` set mtime back.
    return status.st_size, status.st_ctime_ns, status.st_ino


def unchanged(root: str, stamps: Mapping[str, Stamp]) -> bool:
    return all(stamp(os.path.join(root, name)) == then for name, then in stamps.items())


@contextmanager
def reading() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or 'the data'}: {error.strerror or error}.") from error


class Folder:
    """Names are relative to `root`, so that an index also works for a copy of the folder at another path."""

    def __init__(self, root: str, options: ReadOptions) -> None:
        self.root, self.options, config_dir = root, options, options.config_dir
        self.stamps: dict[str, Stamp] = {}
        self.notes: list[str] = []
        #: The files that are left out for their format.
        self.unread: set[str] = set()
        #: Where list files are looked for, in order.
        self.list_places = [""]
        if config_dir is not None:
            place = os.path.relpath(os.path.realpath(config_dir), os.path.realpath(root))
            self.list_places.insert(0, "" if place == "." else place)

    def path(self, name: str) -> str:
        return os.path.join(self.root, name)

    def watch(self, name: str) -> str:
        """Stamp a file or folder before it is read, and return its path."""
        path = self.path(name)
        if name not in self.stamps:
            self.stamps[name] = stamp(path)
        return path

    def list(self, name: str = "") -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Return a folder's subfolders and files, sorted, without hidden entries."""
        folders, files = [], []
        with os.scandir(self.watch(name)) as entries:
            for entry in entries:
                if entry.name[0] == "." or entry.name in _CLUTTER:
                    continue
                if entry.is_dir():
                    folders.append(entry.name)
                else:
                    files.append(entry.name)
        return tuple(sorted(folders)), tuple(sorted(files))

    def images(self, place: str, above: tuple[Stamp, ...] = ()) -> Iterator[str]:
        """Yield the images in a folder and below it, in sorted order."""
        subfolders, files = self.list(place)
        if self.stamps[place] in above:  # A link back up the tree.
            return
        prefix = os.path.join(place, "")
        found = [prefix + name for name in files if is_image_name(name)]
        if len(found) < len(files):
            self.unread.update(prefix + n for n in files if not (is_image_name(n) or _BESIDE.fullmatch(n)))
        yield from found
        for name in subfolders:
            yield from self.images(prefix + name, (*above, self.stamps[place]))

    def find_folder(self, wanted: Iterable[str], among: Iterable[str] | None = None) -> str | None:
        """Return the first of `wanted` that is a subfolder, in any letter case."""
        present = {name.lower(): name for name in among or self.list()[0]}
        return next((present[name] for name in wanted if name in present), None)

    def find_list(self, *wanted: str) -> str | None:
        """Return the first of `wanted` that is a file in a place for lists, in any letter case."""
        for place in self.list_places:
            present = {name.lower(): name for name in self.list(place)[1]}
            for name in wanted:
                if name in present:
                    return os.path.join(place, present[name])
        return None
