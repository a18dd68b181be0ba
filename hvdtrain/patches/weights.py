"""What a model lists among its weights."""

from collections.abc import Iterable
from typing import Any


def only_variables(weights: Iterable[Any]) -> list[Any]:
    """Keep only the variables. Keras 2 also lists the vocabularies that layers adapt, which are not."""
    return [each for each in weights if hasattr(each, "assign")]
