"""The usual names of a data set's folders: those of its splits, of its images and of its lists."""

import os
import re
from collections.abc import Sequence

from hvdtrain.data.images import is_image_name
from hvdtrain.data.readers.folder import Folder

#: A split is known by the pattern of its names.
Split = re.Pattern[str]


def _named(word: str) -> Split:
    return re.compile(
        rf"(.*[-_ ])?({word})([-_ ]?(set|data|dataset|images?|imgs?|split|[0-9]+))?", re.IGNORECASE
    )


TRAIN, VAL, TEST = _named("train|training"), _named("val|validation|valid"), _named("test|testing")
PHOTO_FOLDERS = ("images", "image", "imgs", "img", "photos", "pictures")
IMAGE_FOLDERS = (*PHOTO_FOLDERS, "data")
_LIST_FOLDERS = re.compile(r"(label|annotation|list|split|imageset|csv)s?|meta(data)?", re.IGNORECASE)
#: A folder that holds some of the images, and is not a class.
_PART = re.compile(r"(.*(?:part|batch|chunk|shard|images?|volume)[\W_]*)[0-9]+", re.IGNORECASE)


def find(folder: Folder, split: Split, *, flat: bool = False) -> str | None:
    """Return the split's folder, such as `train` or `training_set`.

    A folder such as `toy_train` that holds images directly may be a class, so it counts only with `flat`.
    """
    matches = [match for name in folder.list()[0] if (match := split.fullmatch(name))]
    plain = [match[0] for match in matches if match[0] == match[2]]
    if plain:
        return folder.find_folder("train training val validation valid test testing".split(), plain)
    longer = [m[0] for m in matches if flat or not any(map(is_image_name, folder.list(m[0])[1]))]
    return longer[0] if len(longer) == 1 else None


def list_folders(folder: Folder, place: str = "") -> list[str]:
    """Return the subfolders, such as `labels/`, whose names say that they hold tables or lists."""
    return [os.path.join(place, name) for name in folder.list(place)[0] if _LIST_FOLDERS.fullmatch(name)]


def is_split(name: str) -> bool:
    return any(each.fullmatch(name) for each in (TRAIN, VAL, TEST))


def are_parts(names: Sequence[str]) -> bool:
    """Whether these folders, such as `part_1` and `part_2`, only spread the images out."""
    stems = {match and match[1].lower() for match in map(_PART.fullmatch, names)}
    return len(stems) == 1 and None not in stems


def of_cell(cell: str) -> Split | None:
    """Return the split that a table's cell names, such as PublicTest or dev."""
    name = cell.lower()
    name = "test" if name.endswith(("test", "holdout")) else "val" if name in ("dev", "eval") else name
    return next((each for each in (TRAIN, VAL, TEST) if each.fullmatch(name)), None)
