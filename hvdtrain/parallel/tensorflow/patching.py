"""Replaces functions of Keras, TensorFlow and Python: for a whole job, or within a block."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import tensorflow as tf

#: The replacements that `install_patches` has yet to make.
_pending: list[tuple[tuple[Any, str], Callable]] = []


def around(method: tuple[Any, str]) -> Callable[[Callable], Callable]:
    """Have `install_patches` replace a method with a function whose first argument is the original."""

    def register(hook: Callable) -> Callable:
        _pending.append((method, hook))
        return hook

    return register


def install_patches() -> None:
    """Joining a job calls this, so that importing hvdtrain changes nothing."""
    while _pending:
        _patch(*_pending.pop(0))


def _patch(method: tuple[Any, str], hook: Callable) -> None:
    original = getattr(*method, None)  # If it is gone, `probes.check` says so.

    @functools.wraps(original or hook, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    # A class may keep a built-in such as `open` as an attribute, where a function would be bound.
    if isinstance(method[0], ModuleType) and not inspect.isfunction(original):
        setattr(*method, functools.update_wrapper(functools.partial(wrapper), original or hook, updated=()))
    else:
        setattr(*method, tf.autograph.experimental.do_not_convert(wrapper))


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give one object another attribute for a while, unseen by Keras's tracking."""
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
    """As `around`, but only within a block."""
    with ExitStack() as stack:
        for method in methods:
            stack.callback(setattr, *method, getattr(*method))
            _patch(method, hook)
        yield
