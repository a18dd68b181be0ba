"""What a callback can reach: its attributes, the script's functions that it calls, and their variables."""

import argparse
import functools
import inspect
import sys
import types
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from hvdtrain.patches.keras_classes import classes, is_stock
from hvdtrain.workers.script_code import LIBRARIES

#: Keras sets these on every callback.
_KERAS_SETS = ("model", "_model", "params", "validation_data")


class Namespace(NamedTuple):
    """Named values that code can change: an object's attributes, a function's closure, or some globals."""

    #: The same in every run of the script.
    name: str
    read: Callable[[], dict[str, Any]]
    write: Callable[[str, Any], None]


class Reach:
    def __init__(self, callbacks: Iterable[Any]) -> None:
        self.namespaces: list[Namespace] = []
        #: The script's own code that the callbacks may run.
        self.code: list[types.CodeType] = []
        self._seen: set[int] = set()
        self._names = Counter[str]()
        for callback in callbacks:
            if is_stock(type(callback)):  # A LambdaCallback or a LearningRateScheduler holds functions.
                for each in filter(callable, _attributes_of(callback).values()):
                    self._visit(each)
            elif not type(callback).__module__.startswith("hvdtrain."):
                self._visit_object(callback)

    def _visit(self, thing: Any) -> None:
        if id(thing) in self._seen or isinstance(thing, classes("layers.Layer", "optimizers.Optimizer")):
            return
        self._seen.add(id(thing))
        if isinstance(thing, types.MethodType):
            self._visit(thing.__self__)
        elif isinstance(thing, functools.partial):
            given = dict(enumerate(thing.args)) | thing.keywords
            self._add("partial", lambda: {str(name): each for name, each in given.items()}, _cannot_write)
            self._visit(thing.func)
        elif isinstance(thing, tf.types.experimental.PolymorphicFunction):
            self._visit(thing.python_function)
        elif isinstance(thing, types.FunctionType):
            if not thing.__code__.co_filename.startswith(LIBRARIES):
                self._visit_function(thing)
        elif isinstance(thing, type):
            for each in filter(_is_the_scripts, thing.__mro__):
                self._add(f"class {each.__name__}", *_of_attributes(each))
        elif _is_the_scripts(type(thing)) or isinstance(thing, types.SimpleNamespace | argparse.Namespace):
            self._visit_object(thing)

    def _visit_object(self, thing: Any) -> None:
        self._seen.add(id(thing))
        # What a data set remembers comes back when its batches are read again.
        if hasattr(thing, "__dict__") and not isinstance(thing, classes("utils.Sequence")):
            self._add(type(thing).__name__, *_of_attributes(thing))
            self._visit(type(thing))

    def _visit_function(self, function: types.FunctionType) -> None:
        self.code += (codes := list(_with_inner_code(function.__code__)))
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        used, module = {name for code in codes for name in code.co_names}, function.__globals__
        self._add(
            function.__qualname__,
            lambda: {name: cell.cell_contents for name, cell in cells.items() if cell != types.CellType()},
            lambda name, value: setattr(cells[name], "cell_contents", value),
        )
        self._add(
            f"globals of {function.__qualname__}",
            lambda: {name: module[name] for name in sorted(used) if name in module},
            module.__setitem__,
        )

    def _add(self, name: str, read: Callable[[], dict[str, Any]], write: Callable[[str, Any], None]) -> None:
        self._names[name] += 1
        self.namespaces.append(Namespace(f"{name}-{self._names[name]}", read, write))
        for value in read().values():
            self._visit(
                getattr(value, "__func__", value) if isinstance(value, staticmethod | classmethod) else value
            )


def _attributes_of(thing: Any) -> dict[str, Any]:
    ignored = _KERAS_SETS if isinstance(thing, classes("callbacks.Callback")) else ()
    return {name: value for name, value in vars(thing).items() if name not in ignored}


def _of_attributes(thing: Any) -> tuple[Callable[[], dict[str, Any]], Callable[[str, Any], None]]:
    write = functools.partial(setattr, thing) if isinstance(thing, type) else vars(thing).__setitem__
    return functools.partial(_attributes_of, thing), write


def _cannot_write(name: str, value: Any) -> None:
    """A partial's arguments are never replaced, though a list among them may be filled."""


def _is_the_scripts(kind: type) -> bool:
    """A notebook's class has a module with no file. So has a built-in, but it has no Python methods."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    if file:
        return not file.startswith(LIBRARIES)
    return kind.__module__ == "__main__" or any(map(inspect.isfunction, vars(kind).values()))


def _with_inner_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_inner_code(constant)
