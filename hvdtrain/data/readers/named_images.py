"""A folder's images, by the names that a table may give them."""

import os

from hvdtrain.data.readers import lists
from hvdtrain.data.readers.folder import Folder

IMAGENET = "ILSVRC2012_val_"


class NamedImages:
    """Finds an image by a name that may lack its folders or its extension."""

    def __init__(self, folder: Folder, top: str) -> None:
        self._folder, self._top = folder, top
        unread, self._paths = set(folder.unread), set(folder.images(top))
        # A file in an unreadable format needs no warning here, as a row that names it is reported.
        folder.unread = unread if self._paths else folder.unread
        self.are_imagenets = any(IMAGENET in path for path in self._paths)
        self._by_key: dict[str, list[str]] = {}
        for path in sorted(self._paths):
            stem = os.path.splitext(path)[0]
            for key in {_key(stem), _key(stem[len(top) :].lstrip("/")), _key(os.path.basename(stem))}:
                self._by_key.setdefault(key, []).append(path)

    def __len__(self) -> int:
        return len(self._paths)

    def __contains__(self, path: str) -> bool:
        return path in self._paths

    def find(self, given: str) -> list[str]:
        given = given.replace("\\", "/").removeprefix("./")
        for path in (os.path.join(self._top, given), given):
            if path in self._paths:
                return [path]
        if "/" in given and os.path.isfile(self._folder.path(given)):
            return [given]
        stem, extension = os.path.splitext(given) if lists.has_image_extension(given) else (given, "")
        found = self._by_key.get(_key(stem)) or self._moved(stem)
        same = [path for path in found if os.path.splitext(path)[0].endswith(f"/{os.path.basename(stem)}")]
        return [path for path in same or found if path.lower().endswith(extension.lower())]

    def _moved(self, stem: str) -> list[str]:
        """Find a path from another machine by its last folder and name, so that cat/1 is never dog/1."""
        place, name = os.path.split(stem)
        ending = f"/{os.path.basename(place)}"
        rows = ((path, os.path.dirname(path)) for path in self._by_key.get(_key(name), ()))
        return [path for path, parent in rows if parent == self._top or parent.endswith(ending)]

    def exists(self, given: str) -> bool:
        return bool(self.find(given))

    def missing(self, given: str) -> str:
        """The path under which an image that is not there gets reported."""
        return os.path.join(self._top, given.replace("\\", "/"))


def _key(stem: str) -> str:
    """Names match in any letter case, and numbers by value, as a spreadsheet saves the name 007 as 7."""
    return lists.normalized(stem).casefold() if (number := lists.whole_number(stem)) is None else str(number)
