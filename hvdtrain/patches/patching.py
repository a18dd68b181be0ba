"""Replaces a function of Keras, TensorFlow or Python. `table.py` lists those that stay replaced."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any


def wrap(method: tuple[Any, str], hook: Callable) -> None:
    """Permanently replace a method with `hook`, which gets the original as its first argument."""
    original = getattr(*method)

    @functools.wraps(original, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    # A class may store a built-in such as `open` as an attribute. A plain function would become a bound
    # method there, but a `partial`, like a built-in, does not.
    if isinstance(method[0], ModuleType) and not inspect.isfunction(original):
        setattr(*method, functools.update_wrapper(functools.partial(wrapper), original, updated=()))
    else:
        setattr(*method, as_library_code(wrapper))


def as_library_code(function: Callable) -> Callable:
    """Have AutoGraph leave this function alone, as it does TensorFlow's and Keras's own.

    `do_not_convert` would also turn AutoGraph off for what the function calls, such as a data set's maps.
    """
    vars(function)["autograph_info__"] = None
    return function


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute of one object within the block, bypassing Keras's tracking of attributes."""
    attributes = vars(owner)
    earlier = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(earlier)


@contextmanager
def patched(methods: Iterable[tuple[Any, str]], hook: Callable) -> Iterator[None]:
    """As `wrap`, but only within a block."""
    with ExitStack() as stack:
        for method in methods:
            stack.callback(setattr, *method, getattr(*method))
            wrap(method, hook)
        yield
