"""What a model lists among its weights."""

from collections.abc import Iterable
from typing import Any


def only_variables(weights: Iterable[Any]) -> list[Any]:
    """Keras 2 also lists each vocabulary that a layer adapts, as an object that is no variable."""
    return [each for each in weights if hasattr(each, "assign")]
