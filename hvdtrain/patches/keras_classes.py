"""Keras's public classes, in whichever versions the script has loaded: Keras 3, and perhaps Keras 2."""

import functools
import operator
from contextlib import suppress
from types import ModuleType
from typing import Any

import keras

_packages: list[ModuleType] = [keras]


@functools.cache
def classes(*names: str) -> tuple[Any, ...]:
    """Return every version's class for each name, such as `layers.Dense`. A version need not have all."""
    found = []
    for package in _packages:
        for name in names:
            with suppress(AttributeError):
                found.append(operator.attrgetter(name)(package))
    return tuple(found)


def add_package(package: ModuleType) -> None:
    _packages.append(package)
    classes.cache_clear()


def package_of(thing: Any, name: str) -> ModuleType:
    """Return the version of Keras that `thing` belongs to. `name` is that of its class, such as `Model`."""
    return next(each for each in _packages if isinstance(thing, operator.attrgetter(name)(each)))


def is_stock(thing: Any) -> bool:
    """Whether a class or a function is Keras's own."""
    return str(getattr(thing, "__module__", "")).partition(".")[0] in (each.__name__ for each in _packages)
