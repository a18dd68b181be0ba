"""`--config FILE.toml`: settings by the names of their flags."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hvdtrain.cli.parser import suggestion
from hvdtrain.errors import InputError
from hvdtrain.training.settings import BATCH_SETTINGS, DECLARED

_MOST_BYTES = 2**20
#: A flag from one of these groups replaces the whole group in the file.
_ALTERNATIVES = (BATCH_SETTINGS, ("compression", "quantization_bits"), ("data_dir", "dataset"))


def under_flags(path: str, flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the file's settings with the command line's on top."""
    replaced = {name for group in _ALTERNATIVES if flags.keys() & set(group) for name in group}
    return {**{name: value for name, value in _read(path).items() if name not in replaced}, **flags}


def _read(path: str) -> dict[str, Any]:
    chosen: dict[str, Any] = {}
    for key, value in _table(Path(path)).items():
        name = key.strip().lstrip("-").lower().replace("-", "_")
        if isinstance(value, dict):
            raise InputError(f"{path}: remove the heading [{key}]; settings go at the top level")
        if name not in DECLARED:
            raise InputError(f"{path}: {key} is not a setting{suggestion(name, DECLARED)}")
        if name in chosen:
            raise InputError(f"{path}: {name} is set twice")
        if isinstance(value, list):
            raise InputError(f"{path}: {key} takes one value, not a list")
        try:
            chosen[name] = DECLARED[name]["parse"](str(value))
        except ValueError as error:
            raise InputError(f"{path}: {key}: {error}, got {value!r}") from None
    return chosen


def _table(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise InputError(f"--config {path} is over the limit of 1 MiB; is it the right file?")
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read --config {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text: save it again with that encoding") from None
    except tomllib.TOMLDecodeError as error:
        hint = "A line reads name = value, with text in quotes and Windows paths in single quotes"
        raise InputError(f"{path} is not valid TOML: {error}. {hint}") from None
