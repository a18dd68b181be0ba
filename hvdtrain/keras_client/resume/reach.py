"""What a callback can reach: its attributes, the script's functions that it calls, and their variables."""

import argparse
import inspect
import sys
import types
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import tensorflow as tf

from hvdtrain.patches.keras_classes import classes, is_stock
from hvdtrain.workers.script_code import is_library

#: Keras sets these on every callback.
_KERAS_SETS = ("model", "_model", "params", "validation_data")
#: A longer list, or a longer chain of objects, is taken for data, and not for a callback's helpers.
_MOST_MEMBERS, _MOST_DEPTH = 16, 8


class Namespace(NamedTuple):
    """Named values that code can change: an object's attributes, a variable of a closure, or a global."""

    #: The same in every run of the script.
    name: str
    #: The class, function or module that it belongs to.
    owner: str
    read: Callable[[], dict[str, Any]]
    write: Callable[[str, Any], None]


class Reach:
    def __init__(self, callbacks: Iterable[Any]) -> None:
        self.namespaces: list[Namespace] = []
        #: The script's own code that the callbacks may run.
        self.code: list[types.CodeType] = []
        self._depth = 0
        self._seen: set[Hashable] = set()
        self._names = Counter[tuple[str, str]]()
        for callback in callbacks:
            if is_stock(type(callback)):  # A LambdaCallback or a LearningRateScheduler holds functions.
                for each in filter(callable, _attributes_of(callback).values()):
                    self._visit(each)
            elif not type(callback).__module__.startswith("hvdtrain."):
                self._visit_object(callback)

    def _visit(self, thing: Any) -> None:
        is_a_model_part = isinstance(thing, classes("layers.Layer", "optimizers.Optimizer"))
        if not (is_a_model_part or id(thing) in self._seen or self._depth > _MOST_DEPTH):
            self._seen.add(id(thing))
            self._depth += 1
            self._look_into(thing)
            self._depth -= 1

    def _look_into(self, thing: Any) -> None:
        if type(thing) in (list, tuple, dict):
            for each in (
                (thing.values() if isinstance(thing, dict) else thing) if len(thing) <= _MOST_MEMBERS else ()
            ):
                self._visit(each)
        elif isinstance(thing, types.MethodType):
            self._visit(thing.__self__)
        elif isinstance(thing, partial):
            given = dict(enumerate(thing.args)) | thing.keywords
            self._add("partial", lambda: {str(name): each for name, each in given.items()}, _cannot_write)
            self._visit(thing.func)
        elif isinstance(thing, tf.types.experimental.PolymorphicFunction):
            self._visit(thing.python_function)
        elif isinstance(thing, types.FunctionType):
            if not is_library(thing.__code__.co_filename):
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
        # A variable is named after where it lives, so that another callback before this one renames nothing.
        owner, module = function.__qualname__.rpartition(".<locals>")[0], function.__globals__
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if id(cell) not in self._seen:
                self._seen.add(id(cell))
                self._add(owner, partial(_read_cell, name, cell), partial(_write_cell, cell), name)
        for name in sorted({name for code in codes for name in code.co_names}):
            if (id(module), name) not in self._seen:
                self._seen.add((id(module), name))
                self._add(
                    module.get("__name__", ""), partial(_read_global, module, name), module.__setitem__, name
                )

    def _add(
        self,
        owner: str,
        read: Callable[[], dict[str, Any]],
        write: Callable[[str, Any], None],
        variable: str = "",
    ) -> None:
        self._names[owner, variable] += 1
        label = f"{variable} in {owner}" if variable else owner
        self.namespaces.append(Namespace(f"{label}-{self._names[owner, variable]}", owner, read, write))
        for value in read().values():
            self._visit(
                getattr(value, "__func__", value) if isinstance(value, staticmethod | classmethod) else value
            )


def _attributes_of(thing: Any) -> dict[str, Any]:
    ignored = _KERAS_SETS if isinstance(thing, classes("callbacks.Callback")) else ()
    return {name: value for name, value in vars(thing).items() if name not in ignored}


def _of_attributes(thing: Any) -> tuple[Callable[[], dict[str, Any]], Callable[[str, Any], None]]:
    write = partial(setattr, thing) if isinstance(thing, type) else vars(thing).__setitem__
    return partial(_attributes_of, thing), write


def _read_cell(name: str, cell: types.CellType) -> dict[str, Any]:
    try:
        return {name: cell.cell_contents}
    except ValueError:  # The variable has no value yet.
        return {}


def _write_cell(cell: types.CellType, name: str, value: Any) -> None:
    cell.cell_contents = value


def _read_global(module: dict[str, Any], name: str) -> dict[str, Any]:
    return {name: module[name]} if name in module else {}


def _cannot_write(name: str, value: Any) -> None:
    """A partial's arguments are never replaced, though a list among them may be filled."""


def _is_the_scripts(kind: type) -> bool:
    """A notebook's class has a module with no file. So has a built-in, but it has no Python methods."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    if file:
        return not is_library(file)
    return kind.__module__ == "__main__" or any(map(inspect.isfunction, vars(kind).values()))


def _with_inner_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_inner_code(constant)
