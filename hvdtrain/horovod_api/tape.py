"""`DistributedGradientTape`."""

from collections.abc import Sequence
from typing import Any, Self

import tensorflow as tf

from hvdtrain import job as jobs
from hvdtrain.horovod_api.arguments import reducer_from
from hvdtrain.job.collectives import Average, ReduceOp
from hvdtrain.job.compression import Compression, Compressor
from hvdtrain.patches.compat import unwrapped, variable_id
from hvdtrain.patches.weights import only_variables
from hvdtrain.sharing.markers import is_marking
from hvdtrain.updates.gradients import scaled
from hvdtrain.updates.taped import taped_gradients, taped_wires


class DistributedGradientTape:
    """Wraps a `tf.GradientTape`, before or after it records, so that `gradient` averages over the ranks."""

    def __init__(
        self,
        gradtape: tf.GradientTape,
        device_dense: str = "",
        device_sparse: str = "",
        compression: Compressor = Compression.none,
        sparse_as_dense: bool = False,
        op: ReduceOp = Average,
        gradient_predivide_factor: float = 1.0,
        num_groups: int = 0,
        groups: Any = None,
        process_set: Any = None,
        scale_local_gradients: bool = True,
    ) -> None:
        self._reducer = reducer_from("DistributedGradientTape", **locals())
        self._tape = gradtape

    def register_local_source(self, source: Any) -> None:
        """Keep this variable's gradient on its rank."""
        self._reducer.register_local(source)

    @tf.autograph.experimental.do_not_convert
    def gradient(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
        *,
        unconnected_gradients: Any = tf.UnconnectedGradients.NONE,
    ) -> Any:
        own = self._tape.gradient(target, sources, output_gradients, unconnected_gradients)
        if is_marking():  # In a shared step, the gradients already cover the whole batch.
            factor = self._reducer.weight() * jobs.size()
            return tf.nest.map_structure(lambda each: scaled(each, round(factor)), own)
        reduced = self._reducer(tf.nest.flatten(own), tf.nest.flatten(sources))
        for source, gradient in zip(tf.nest.flatten(sources), reduced, strict=True):
            if gradient is not None and isinstance(unwrapped(source), tf.Variable):
                taped_wires()[variable_id(source)] = self._reducer.wire
                taped_gradients()[variable_id(source)] = gradient
        return tf.nest.pack_sequence_as(own, reduced)

    def get_local_and_global_gradients(
        self,
        target: Any,
        sources: Sequence[Any],
        output_gradients: Any = None,
        use_generic_names: bool = False,
    ) -> tuple[list[tuple[Any, Any]], list[tuple[Any, Any]]]:
        """Return two lists of (source, gradient): one for the local sources, and one for the others."""
        pairs = list(zip(sources, self.gradient(target, sources, output_gradients), strict=True))
        local = [each for each in pairs if self._reducer.is_local(each[0])]
        return local, [each for each in pairs if not self._reducer.is_local(each[0])]

    def __enter__(self) -> Self:
        self._tape.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self._tape.__exit__(*error)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_tape"), name)


@tf.autograph.experimental.do_not_convert  # AutoGraph would add its own names to `locals()`.
def PartialDistributedGradientTape(
    gradtape: tf.GradientTape,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Compression.none,
    sparse_as_dense: bool = False,
    op: ReduceOp = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Any = None,
    process_set: Any = None,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
) -> DistributedGradientTape:
    """`DistributedGradientTape`, but the weights of `local_layers` are each rank's own."""
    options = dict(locals())
    weights = weights_of(options.pop("local_layers"))
    tape = DistributedGradientTape(**options)
    for weight in weights:
        tape.register_local_source(weight)
    return tape


def weights_of(local_layers: Any) -> list[Any]:
    layers = [] if local_layers is None else tf.nest.flatten(local_layers)
    if not all(hasattr(layer, "weights") for layer in layers):
        raise ValueError(f"local_layers must be a layer or a list of layers, not {local_layers!r}")
    if unbuilt := [layer.name for layer in layers if not layer.built]:
        raise ValueError(f"local layer {unbuilt[0]} has no weights yet: build the model first")
    return [weight for layer in layers for weight in only_variables(layer.weights)]
