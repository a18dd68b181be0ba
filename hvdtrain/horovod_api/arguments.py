"""The values that Horovod's functions take, and the refusal of those that hvdtrain lacks."""

import enum
from collections.abc import Callable
from typing import Any, NoReturn

_SEE = "See docs/horovod.md for what to use instead"


class ReduceOp(enum.Enum):
    Average = "Average"
    Sum = "Sum"
    Min = "Min"
    Max = "Max"
    Product = "Product"


Average, Sum, Min, Max, Product = ReduceOp


class Unsupported(NotImplementedError, AttributeError):
    """A missing Horovod name. It is an AttributeError too, so that `hasattr` answers False."""


def refuse(function: str, **arguments: tuple[Any, Any]) -> None:
    """Raise for each argument, given as (value, default), that is not at its default."""
    for name, (value, default) in arguments.items():
        if value is not default and value != default:
            raise NotImplementedError(f"hvdtrain does not support {function}({name}={value!r}). {_SEE}")


def missing_from(module: str) -> Callable[[str], NoReturn]:
    """A module's `__getattr__`, which tells one of Horovod's names from a typing error."""

    def missing(name: str) -> NoReturn:
        if name in _ABSENT.split():
            raise Unsupported(f"hvdtrain does not support Horovod's {name}. {_SEE}")
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return missing


def checked_op(op: Any, allowed: tuple[ReduceOp, ...] = (Average, Sum)) -> ReduceOp:
    if op not in allowed:
        names = " or ".join(f"hvd.{each.name}" for each in allowed)
        raise NotImplementedError(f"hvdtrain does not support op={op!r} here: use {names}")
    return op


#: What horovod.tensorflow or horovod.tensorflow.keras has, and hvdtrain has not.
_ABSENT = """
    Adasum elastic ProcessSet global_process_set add_process_set remove_process_set process_set_included_op
    start_timeline stop_timeline broadcast_global_variables BroadcastGlobalVariablesHook broadcast_object_fn
    LocalGradientAggregationHelper check_extension check_num_rank_power_of_2 gpu_available
    handle_average_backwards_compatibility split_list refs_to_vars vars_to_refs is_version_greater_equal_than
"""
