"""A digest of the arithmetic that leads to a step's gradients, which shows edits that no config does."""

import hashlib
from collections import Counter
from contextlib import ExitStack
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hvdtrain.job import Job
from hvdtrain.parallel.fused_batch_norm import batch_norm_for_sharing
from hvdtrain.patches import compat, fit_internals
from hvdtrain.sharing import passes
from hvdtrain.sharing.graph import read_graph
from hvdtrain.updates import marking
from hvdtrain.updates.gradients import GradientReducer
from hvdtrain.updates.optimizer import OptimizerExchange

#: Whether a step has these ops depends on the wire format, and not on the script.
_LEFT_OUT = ("IdentityN", "UnsortedSegmentSum")


def digest_of(job: Job, trace: Any, setting: Any) -> dict[str, str]:
    """Two digests can be compared only if their `setting` is the same, as other versions trace other ops."""
    block = read_graph(trace.graph, in_xla=True)
    passes.keep_only_the_gradients(block)
    nodes = [x for x in block.all_nodes() if x.outputs and x.outputs[0].dtype.is_floating]
    constants = (np.float32(tf.make_ndarray(x.attr("value"))).tobytes() for x in nodes if x.type == "Const")
    return {
        "setting": repr((tf.__version__, keras.__version__, job.devices.gpu is None, setting)),
        "ops": _hash(sorted(Counter(x.type for x in nodes if x.type not in _LEFT_OUT).items())),
        "constants": _hash(sorted(constants)),
    }


def digests_differ(earlier: dict[str, str] | None, now: dict[str, str] | None, *, seeded: bool) -> bool:
    """Unless the script is `seeded`, it may draw the constants of its step at random."""
    if not (earlier and now and earlier["setting"] == now["setting"]):
        return False
    return any(earlier[key] != now[key] for key in ("ops", "constants")[: 1 + seeded])


def trace_apart(model: keras.Model, batch: Any) -> Any:
    """Trace a step that is not shared, with markers that nothing will run."""
    reducer = GradientReducer.plain()
    trace = marking.SharedTrace(
        lambda _: OptimizerExchange(reducer, 1, False), lambda: reducer, False, "digest"
    )
    with ExitStack() as stack:
        stack.enter_context(marking.tracing(trace))
        stack.enter_context(batch_norm_for_sharing(model, None))
        return tf.function(fit_internals.keras_step(model, "train")).get_concrete_function(batch)


def is_told_by_configs(model: keras.Model) -> bool:
    """Whether all of the step is Keras's own code, so that no edit can hide from the layers' configs."""
    layers, objectives = compat.layers_of(model), keras.tree.flatten(compat.compiled_with(model).get("loss"))
    activations = [getattr(each, "activation", None) for each in layers]
    parts = [
        *map(type, layers),
        *filter(None, activations),
        *(x for x in objectives if not isinstance(x, str)),
    ]
    is_stock = all(str(getattr(each, "__module__", "")).startswith("keras.") for each in parts)
    return is_stock and not any(isinstance(each, keras.layers.Lambda) for each in layers)


def _hash(items: Any) -> str:
    return hashlib.sha256(repr(items).encode()).hexdigest()[:16]
