"""Find a recipe by its command name, its module or its file."""

import importlib
import sys
import traceback
from pathlib import Path
from types import ModuleType

from hvdtrain.errors import InputError
from hvdtrain.recipe_client.recipe import Recipe

#: Command name to summary. The recipe is `recipe` in the module of that name.
RECIPES = {
    "resnet": "ResNet of depth 6n+2 for CIFAR-10 and other small images",
    "resnet50": "ResNet-50 for ImageNet, with the large-batch recipe of Goyal et al.",
    "inception": "InceptionV3 for ImageNet, with its auxiliary head",
    "alexnet": "AlexNet for ImageNet",
    "cifar-cnn": "A small convolutional network for CIFAR-10, with a large gradient",
}


def load_recipe(name: str) -> Recipe:
    """Return a built-in recipe, or the one at `module:attribute` or `path/file.py:attribute`."""
    if name in RECIPES:
        return importlib.import_module(f"hvdtrain.recipes.{name.replace('-', '_')}").recipe
    source, _, attribute = name.rpartition(":")
    if not source or not attribute.isidentifier():
        raise InputError(
            f"unknown recipe {name!r}: give one of {', '.join(RECIPES)}, "
            "or your own as module:attribute or path/file.py:attribute"
        )
    module = _import(source)
    recipe = getattr(module, attribute, None)
    if not isinstance(recipe, Recipe):
        found = [key for key, value in vars(module).items() if isinstance(value, Recipe)]
        problem = "is not an hvdtrain.Recipe" if hasattr(module, attribute) else "does not exist"
        hint = f"; its recipes are: {', '.join(found)}" if found else ""
        raise InputError(f"{attribute!r} in {source} {problem}{hint}")
    return recipe


def _import(source: str) -> ModuleType:
    is_file = source.endswith(".py")
    path = Path(source).expanduser().absolute() if is_file else None
    if path and not path.is_file():
        raise InputError(f"no such recipe file: {source}")
    # As under `python file.py`, the recipe can import its neighbours. The folder comes last, so that
    # a stray `keras.py` or `tensorflow/` in it cannot replace the real one.
    folder = str(path.parent if path else Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)
    try:
        return _import_file(path) if path else importlib.import_module(source)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(f"{error.name}."):
            raise InputError(f"no module {source!r} in {folder} or on Python's path") from error
        raise InputError(
            f"cannot import {source}{_place(error, folder)}: {type(error).__name__}: {error}"
        ) from error


def _import_file(path: Path) -> ModuleType:
    """Import a file from its source, because cached bytecode can miss an edit that keeps the file's size."""
    name = f"hvdtrain_recipe_{path.stem}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module


def _place(error: Exception, folder: str) -> str:
    """Name the last line of the user's own code that led to the error."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if frame.name == "<module>" and frame.filename.startswith(folder):
            return f" ({frame.filename}, line {frame.lineno})"
    return ""
