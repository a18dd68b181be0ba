"""Checks the arguments of Horovod's functions, and refuses those that hvdtrain lacks."""

import math
from collections.abc import Callable
from typing import Any, NoReturn

from hvdtrain.job.collectives import Average, checked_op
from hvdtrain.job.compression import checked_wire
from hvdtrain.updates.gradients import GradientReducer

_SEE = "See docs/horovod.md for what to use instead"


class Unsupported(NotImplementedError, AttributeError):
    """A missing Horovod name. It is an AttributeError too, so that `hasattr` answers False."""


def refuse(function: str, **arguments: tuple[Any, Any]) -> None:
    """Raise for each argument, given as (value, default), that is not at its default."""
    for name, (value, default) in arguments.items():
        if value is not default and value != default:
            raise NotImplementedError(f"hvdtrain does not support {function}({name}={value!r}). {_SEE}")


def reducer_from(function: str, **given: Any) -> GradientReducer:
    """Check the Horovod-style arguments that `function` was given, and make a reducer from them.

    Arguments that only tune Horovod's speed, such as `groups`, are ignored.
    """
    refuse(function, process_set=(given["process_set"], None))
    wire, op = checked_wire(given["compression"]), checked_op(given["op"])
    if not 0 < (predivide := given["gradient_predivide_factor"]) < math.inf:
        raise ValueError(f"gradient_predivide_factor must be positive, not {predivide!r}")
    if predivide != 1 and op is not Average:
        raise ValueError("gradient_predivide_factor needs op=hvd.Average")
    dense, scale_local = given["sparse_as_dense"], given["scale_local_gradients"]
    return GradientReducer(wire, op, dense, predivide, given.get("name"), scale_local)


def missing_from(module: str) -> Callable[[str], NoReturn]:
    """Make a module's `__getattr__`, which raises a helpful error for a Horovod name that hvdtrain lacks."""

    def missing(name: str) -> NoReturn:
        if name in _ABSENT.split():
            raise Unsupported(f"hvdtrain does not support Horovod's {name}. {_SEE}")
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return missing


#: What horovod.tensorflow or horovod.tensorflow.keras has, and hvdtrain has not.
_ABSENT = """
    Adasum elastic ProcessSet global_process_set add_process_set remove_process_set process_set_included_op
    start_timeline stop_timeline broadcast_global_variables BroadcastGlobalVariablesHook broadcast_object_fn
    LocalGradientAggregationHelper check_extension check_num_rank_power_of_2 gpu_available
    handle_average_backwards_compatibility split_list refs_to_vars vars_to_refs is_version_greater_equal_than
"""
