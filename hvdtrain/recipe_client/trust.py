"""Remembers which recipes this user has trained with, and so trusts.

A run folder names its recipe, which is code to run, and the folder may be someone else's. A recipe can import
its neighbours, so it is trusted only in the folder where it was trained: a copy elsewhere has other ones.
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
        for path in _files_of(source):
            digest.update(path.read_bytes() if path.is_file() else b"absent")
    except (OSError, ValueError):
        return "unreadable"
    return digest.hexdigest()


def remember(reference: str, digest: str | None) -> None:
    if digest:
        # If this fails, the user must name the recipe later, which is safe.
        with contextlib.suppress(OSError, ValueError):
            (mark := _mark(reference, digest)).parent.mkdir(parents=True, exist_ok=True)
            mark.touch()


def is_trusted(reference: str, digest: str | None) -> bool:
    return digest is None or (digest != "unreadable" and _mark(reference, digest).exists())


def _mark(reference: str, digest: str) -> Path:
    # The file itself is not resolved, because a link to it imports the neighbours of the link.
    folders = [bytes(path.parent.resolve()) for path in _files_of(reference.rpartition(":")[0])]
    return (
        cache_dir() / "trained-recipes" / hashlib.sha256(b"\0".join([digest.encode(), *folders])).hexdigest()
    )


def _files_of(source: str) -> list[Path]:
    """The recipe's file and, if it is named as a module, those of its packages."""
    if source.endswith(".py"):
        return [Path(source).expanduser()]
    top, *rest = source.split(".")
    finder = importlib.machinery.PathFinder
    specs = [importlib.util.find_spec(top) or finder.find_spec(top, [*sys.path, str(Path.cwd())])]
    for name in rest:
        specs.append(specs[-1] and finder.find_spec(name, list(specs[-1].submodule_search_locations or ())))
    if specs[-1] is None or not specs[-1].has_location:
        raise ValueError(source)
    return [Path(spec.origin) for spec in specs if spec and spec.origin]
