"""Reads `--config FILE.toml`, in which each setting has the name of its flag."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hvdtrain.cli.parser import suggestion
from hvdtrain.errors import InputError
from hvdtrain.trainer.settings import BATCH_SETTINGS, DECLARED

_MOST_BYTES, _MOST_DOTS = 2**20, 500
#: The settings in each group are alternatives. A flag for one of them overrides all of them in the file.
_ALTERNATIVES = (BATCH_SETTINGS, ("compression", "quantization_bits"), ("data_dir", "dataset"))


def merge_with_flags(path: str, flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the file's settings, overridden by those from the command line."""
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
        with path.open(encoding="utf-8-sig") as file:
            content = file.read(_MOST_BYTES + 1)
        if len(content) > _MOST_BYTES:
            raise InputError(f"--config {path} is over the limit of 1 MiB; is it the right file?")
        # The parser's memory grows with the square of a dotted key's length.
        if any(line.count(".") > _MOST_DOTS for line in content.splitlines()):
            raise RecursionError
        return tomllib.loads(content)
    except OSError as error:
        raise InputError(f"cannot read --config {path}: {error.strerror}") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply: each line should read name = value") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text: save it again with that encoding") from None
    except tomllib.TOMLDecodeError as error:
        hint = "Each line should read name = value, with text in quotes and Windows paths in single quotes"
        raise InputError(f"{path} is not valid TOML: {error}. {hint}") from None
