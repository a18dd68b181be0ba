"""The folders that hold a training, validation or test set, by their usual names."""

import re

from hvdtrain.data.images import is_image_name
from hvdtrain.data.readers.folder import Folder


def _named(word: str) -> re.Pattern[str]:
    return re.compile(
        rf"(.*[-_ ])?({word})([-_ ]?(set|data|dataset|images?|imgs?|split|[0-9]+))?", re.IGNORECASE
    )


TRAIN, VAL, TEST = _named("train|training"), _named("val|validation|valid"), _named("test|testing")


def find(folder: Folder, split: re.Pattern[str], *, flat: bool = False) -> str | None:
    """Return the split's folder, such as `train` or `training_set`.

    Unless images may lie `flat` in it, one with a longer name must hold none: `toy_train` may be a class.
    """
    matches = [match for name in folder.list()[0] if (match := split.fullmatch(name))]
    plain = [match[0] for match in matches if match[0] == match[2]]
    if plain:
        return folder.find_folder("train training val validation valid test testing".split(), plain)
    longer = [m[0] for m in matches if flat or not any(map(is_image_name, folder.list(m[0])[1]))]
    return longer[0] if len(longer) == 1 else None


def is_split(name: str) -> bool:
    return any(each.fullmatch(name) for each in (TRAIN, VAL, TEST))


def of_cell(cell: str) -> re.Pattern[str] | None:
    """The split that a table's cell names, such as PublicTest or dev."""
    name = cell.lower()
    name = "test" if name.endswith(("test", "holdout")) else "val" if name in ("dev", "eval") else name
    return next((each for each in (TRAIN, VAL, TEST) if each.fullmatch(name)), None)
