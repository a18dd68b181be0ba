"""A strategy decides when a step's values are sent, and what each rank then applies."""

from collections.abc import Callable

from hvdtrain.parallel.strategies.allreduce import Allreduce
from hvdtrain.parallel.strategies.base import Strategy
from hvdtrain.parallel.strategies.local import Local
from hvdtrain.parallel.strategies.partial import Partial

STRATEGIES: dict[str, Callable[..., Strategy]] = {"allreduce": Allreduce, "partial": Partial, "local": Local}
