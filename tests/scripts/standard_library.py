"""Prints how many of the standard library's functions it has looked at, and those that are replaced."""

import functools
import json
import sys
import sysconfig
import types

import keras
import numpy as np

model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
model.fit(np.ones((4, 1)), np.ones(4), verbose=0)


def is_foreign(function):
    """A wrapper copies a function's name and module, but not its code."""
    while isinstance(function, functools.partial):
        function = function.func
    file = function.__code__.co_filename if isinstance(function, types.FunctionType) else "<built in>"
    if file.endswith(
        "typing_extensions.py"
    ):  # TensorFlow imports it, and it mends two functions of `typing`.
        return False
    return "site-packages" in file or not file.startswith((sysconfig.get_path("stdlib"), "<"))


modules = [each for name, each in sys.modules.copy().items() if name.split(".")[0] in sys.stdlib_module_names]
classes = [
    x
    for each in modules
    for x in vars(each).values()
    if isinstance(x, type) and x.__module__ == each.__name__
]
functions = {
    f"{owner.__name__}.{name}": value
    for owner in (*modules, *classes)
    for name, value in vars(owner).items()
    if isinstance(value, types.FunctionType | types.BuiltinFunctionType | functools.partial)
}
replaced = [name for name, function in functions.items() if is_foreign(function)]
replaced += [
    name for name in ("stdin", "stdout", "stderr") if getattr(sys, name) is not getattr(sys, f"__{name}__")
]
print("RESULT", json.dumps([len(functions), replaced]))
