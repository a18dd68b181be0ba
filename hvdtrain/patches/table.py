"""Every function of TensorFlow and Keras that hvdtrain replaces for a whole job.

Importing hvdtrain changes nothing: a job installs these rows when it starts. A row names its hook, and
does not import it, because the hooks belong to the packages above this one. Keras 2's rows are in
`keras_2/`, and are installed when the script imports that version.
"""

import functools
import pkgutil
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import h5py
import keras
import tensorflow as tf
import wrapt

from hvdtrain.errors import HvdtrainError
from hvdtrain.patches import compat, patching, probes

#: A class or a module, and the name of a function in it.
Target = tuple[Any, str]


@dataclass(frozen=True)
class Patch:
    target: Target
    #: The dotted name of a function that gets the original, and then the call's arguments.
    hook: str
    reason: str
    #: Checks at start-up that the replacement still takes effect. It is listed in `probes.py` too.
    probe: Callable[[], bool]

    @property
    def name(self) -> str:
        return f"{self.target[0].__name__}.{self.target[1]}"


def _rows(targets: Iterable[Target], hook: str, reason: str, probe: Callable[[], bool]) -> list[Patch]:
    return [Patch(target, hook, reason, probe) for target in targets]


def model_rows(
    model: type, probe_methods: Callable[[], bool], probe_steps: Callable[[], bool]
) -> list[Patch]:
    """The rows for one version of Keras's `Model`."""
    methods = [
        Patch(
            (model, name),
            f"hvdtrain.keras_client.hooks.{name}_hook",
            "A distributed model runs in our loop, and any other gets the replica check and faster kernels.",
            probe_methods,
        )
        for name in ("fit", "evaluate", "predict")
    ]
    steps = [
        Patch(
            (model, f"make_{kind}_function"),
            f"hvdtrain.keras_client.functions.make_{kind}_function",
            "A distributed model's step is shared. Any other stays out of XLA if it uses the host's MPI.",
            probe_steps,
        )
        for kind in ("train", "test", "predict")
    ]
    return methods + steps


def saver_rows(savers: Iterable[Target], probe: Callable[[], bool]) -> list[Patch]:
    reason = "Ranks that wrote one file together would damage it."
    return _rows(savers, "hvdtrain.keras_client.saving.save_once", reason, probe)


#: What the commands need, as well as scripts.
FOR_ANY_STEP = (
    *_rows(
        compat.PRODUCTS,
        "hvdtrain.parallel.tensorflow.cpu_kernels.multiply",
        "A processor without 16-bit arithmetic multiplies matrices much faster in float32.",
        probes.probe_kernels,
    ),
    Patch(
        compat.CONVOLUTION,
        "hvdtrain.parallel.tensorflow.cpu_kernels.convolve",
        "On a CPU, TensorFlow takes very slow kernels for a batch of one and for 16-bit types.",
        probes.probe_kernels,
    ),
    *_rows(
        compat.FILTER_GRADIENTS,
        "hvdtrain.parallel.tensorflow.cpu_kernels.filter_gradient",
        "The filter gradient of a strided 1x1 convolution is wrong, or crashes, in oneDNN.",
        probes.probe_filter_gradients,
    ),
    Patch(
        compat.BATCH_NORM_MOMENTS,
        "hvdtrain.parallel.sync_batch_norm.moments",
        "Keras synchronizes batch norm only under tf.distribute.",
        probes.probe_batch_norm,
    ),
    Patch(
        compat.GRAPH_CALL,
        "hvdtrain.parallel.tensorflow.graph_errors.call_graph",
        "An error of ours must keep its type when it leaves a graph, and a replica check that falls due "
        "inside XLA must wait until the call has returned.",
        probes.probe_graph_call,
    ),
)

#: What only a script needs.
FOR_SCRIPTS = (
    *model_rows(keras.Model, probes.probe_model_methods, probes.probe_step_functions),
    *saver_rows([*compat.SAVERS, (keras.Model, "export"), (tf.saved_model, "save")], probes.probe_savers),
    Patch(
        (keras.Optimizer, "apply"),
        "hvdtrain.updates.keras_hooks.apply",
        "A shared step must know its gradients, an update must round alike on all ranks, and hvd.join() must "
        "find the optimizers that are in use.",
        probes.probe_apply,
    ),
    Patch(
        (keras.optimizers.LossScaleOptimizer, "apply"),
        "hvdtrain.updates.keras_hooks.exchange_before_the_overflow_check",
        "A rank whose gradients overflow would skip the exchange, and leave the others waiting.",
        probes.probe_apply,
    ),
    Patch(
        (tf.GradientTape, "gradient"),
        "hvdtrain.updates.marking.tape_gradient",
        "Gradients that a shared step clips or logs by itself must still travel in its wire format.",
        probes.probe_tape,
    ),
    Patch(
        compat.TRACE_CONTEXT,
        "hvdtrain.updates.marking.trace_anew",
        "A script's own tf.function needs a trace for shared steps, in which its gradients are marked.",
        probes.probe_trace_cache,
    ),
    Patch(
        (tf.data.Dataset, "shuffle"),
        "hvdtrain.keras_client.own_rows.shuffle_before_decoding",
        "A rank can decode only its own rows if the shuffle comes before the decoding.",
        probes.probe_shuffle,
    ),
)

PATCHES = (*FOR_ANY_STEP, *FOR_SCRIPTS)


def _open_event_rows(hooks: Mapping[Target, str]) -> list[Patch]:
    reason = "Python's audit events do not show the files that C code opens."
    return [
        Patch(target, f"hvdtrain.patches.open_events.{hook}", reason, probes.probe_file_openers)
        for target, hook in hooks.items()
    ]


#: These are installed only where something listens for the files that the script opens.
FOR_OPEN_EVENTS = _open_event_rows(
    {
        (h5py.File, "__init__"): "open_hdf5",
        (tf.io.gfile.GFile, "__init__"): "open_gfile",
        (tf.io, "read_file"): "read_file",
        (tf.io, "write_file"): "write_file",
    }
)

_installed: set[Patch] = set()


def install(patches: Iterable[Patch]) -> None:
    """Make those replacements that have not been made yet, or none if any target is missing."""
    pending = [patch for patch in patches if patch not in _installed]
    if missing := [patch.name for patch in pending if not hasattr(*patch.target)]:
        raise HvdtrainError(
            f"TensorFlow {tf.__version__} with Keras {keras.__version__} has no {', '.join(missing)}, which "
            "hvdtrain must replace. Upgrade hvdtrain, or install the versions in its constraints.txt"
        )
    hooks = [pkgutil.resolve_name(":".join(patch.hook.rsplit(".", 1))) for patch in pending]
    for patch, hook in zip(pending, hooks, strict=True):
        patching.wrap(patch.target, hook)
        _installed.add(patch)


@functools.cache
def add_audit_hook(hook: Callable[[str, tuple], None]) -> None:
    """As `sys.addaudithook`, but `hook` also hears of files that C code opens. It cannot be removed."""
    install(FOR_OPEN_EVENTS)
    wrapt.register_post_import_hook(_adapt_opencv, "cv2")
    sys.addaudithook(hook)


def _adapt_opencv(package: Any) -> None:
    hooks = {(package, "imread"): "read_file", (package, "imwrite"): "write_file"}
    install(_open_event_rows({target: hook for target, hook in hooks.items() if hasattr(*target)}))
