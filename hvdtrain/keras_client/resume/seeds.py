"""Python's, NumPy's and TensorFlow's generators in a script that is run again."""

import random
import secrets
from collections.abc import Mapping
from typing import Any

import numpy as np

from hvdtrain.keras_client.resume.packing import packed, unpacked
from hvdtrain.patches import compat


def fresh_seed() -> int:
    return secrets.randbelow(2**31)


def reseed(key: str) -> None:
    source = random.Random(key)
    for generator in _python_generators():
        generator.seed(source.getrandbits(31))
    np.random.seed(source.getrandbits(31))


def capture(arrays: dict[str, np.ndarray]) -> Any:
    words = [np.array(each.getstate()[1], np.uint32) for each in _python_generators()]
    return packed([words, np.random.get_state(legacy=False)], "callbacks/generators", arrays)


def restore(saved: Any, arrays: Mapping[str, np.ndarray]) -> None:
    """After a fit that was skipped, the script then draws what it would have drawn after training."""
    words, numpy = unpacked(saved, arrays)
    for generator, state in zip(_python_generators(), words, strict=False):
        generator.setstate((random.Random.VERSION, tuple(state.tolist()), None))
    if numpy["bit_generator"] == np.random.get_state(legacy=False)["bit_generator"]:
        np.random.set_state(numpy)


def _python_generators() -> list[Any]:
    """The second gives each of TensorFlow's eager ops its seed."""
    return [random, *filter(None, [compat.latest_seeding()])]
