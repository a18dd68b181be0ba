"""Remembers which recipes this user has trained with, and so trusts.

A run folder names its recipe, which is code to run, and the folder may be someone else's.
"""

import contextlib
import hashlib
import importlib.machinery
import importlib.util
import sys
from pathlib import Path

from hvdtrain.data.cache import cache_dir


def digest_of(reference: str) -> str | None:
    """Hash a recipe's file and its packages' files, without running them. None for a built-in recipe."""
    if not (source := reference.rpartition(":")[0]):
        return None
    digest = hashlib.sha256()
    try:
        for path in [Path(source).expanduser()] if source.endswith(".py") else _files_of(source):
            digest.update(path.read_bytes() if path.is_file() else b"absent")
    except (OSError, ValueError):
        return "unreadable"
    return digest.hexdigest()


def remember(digest: str | None) -> None:
    if digest:
        # If this fails, the user must name the recipe later, which is safe.
        with contextlib.suppress(OSError):
            _mark(digest).parent.mkdir(parents=True, exist_ok=True)
            _mark(digest).touch()


def is_trusted(digest: str | None) -> bool:
    return digest is None or (digest != "unreadable" and _mark(digest).exists())


def _mark(digest: str) -> Path:
    return cache_dir() / "trained-recipes" / digest


def _files_of(module: str) -> list[Path]:
    """The module's file and those of its packages."""
    top, *rest = module.split(".")
    finder = importlib.machinery.PathFinder
    specs = [importlib.util.find_spec(top) or finder.find_spec(top, [*sys.path, str(Path.cwd())])]
    for name in rest:
        specs.append(specs[-1] and finder.find_spec(name, list(specs[-1].submodule_search_locations or ())))
    if specs[-1] is None or not specs[-1].has_location:
        raise ValueError(module)
    return [Path(spec.origin) for spec in specs if spec and spec.origin]
