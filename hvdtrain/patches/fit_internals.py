"""The private parts of Keras's own `fit`, `evaluate` and `predict`."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.tensorflow import trainer as keras_trainer
from keras.src.trainers.data_adapters import array_data_adapter, array_slicing
from keras.src.utils import python_utils

from hvdtrain.patches.patching import replaced

#: Among the keywords with which `fit` calls `evaluate`, to have it use the `validation_epochs`.
CACHED_VALIDATION = "_use_cached_eval_dataset"
split_off_validation = array_slicing.train_validation_split


def epochs_of(model: keras.Model, **data: Any) -> Any:
    """Keras's iterator. Each pass is an epoch, of (first step, [last step,] iterator of batches)."""
    return keras_trainer.TFEpochIterator(
        distribute_strategy=model.distribute_strategy, steps_per_execution=model.steps_per_execution, **data
    )


def epochs_fed_by(model: keras.Model, feed: Callable[[Any], Any], **data: Any) -> Any:
    """As `epochs_of`, but `feed` is given Keras's adapter, and returns what each epoch iterates over."""
    epochs = keras_trainer.TFEpochIterator.__new__(keras_trainer.TFEpochIterator)
    super(keras_trainer.TFEpochIterator, epochs).__init__(
        steps_per_execution=model.steps_per_execution, **data
    )
    epochs._distribute_strategy, epochs._distributed_dataset = (
        model.distribute_strategy,
        feed(epochs.data_adapter),
    )
    return epochs


def batches_in(epochs: Any) -> int | None:
    """How many the data have, if that is known. Unlike the adapter, this does not ask a PyDataset again."""
    return epochs._num_batches


def arrays_of(adapter: Any) -> Any:
    """The inputs, labels and weights that an adapter slices. None for the adapters of other data."""
    return adapter._inputs if isinstance(adapter, array_data_adapter.ArrayDataAdapter) else None


def as_sliced(arrays: Any) -> Any:
    """The arrays as tensors, in the types and the structure that their batches get."""
    return keras.tree.lists_to_tuples(array_slicing.convert_to_sliceable(arrays, target_backend="tensorflow"))


def dataset_with_arrays(adapter: Any, arrays: Any) -> tf.data.Dataset:
    """The batches that the adapter would make of other arrays, which have as many rows."""
    with replaced(adapter, "_inputs", arrays):
        return adapter.get_tf_dataset()


class _Indices:
    """Stands for a PyDataset, and gives each batch's index in place of the batch."""

    def __init__(self, dataset: keras.utils.PyDataset) -> None:
        self._dataset = dataset

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dataset, name)

    def __getitem__(self, index: int) -> int:
        return index


def build_batches_with(adapter: Any, build: Callable[[Iterator[int]], Iterator[Any]]) -> None:
    """Have a PyDataset's adapter get its batches from `build`, which gets their indices in order."""

    def batches(generator: Callable[[Any], Iterator[int]]) -> Iterator[Any]:
        twin = copy.copy(adapter)
        twin.py_dataset, twin._standardize_batch = _Indices(adapter.py_dataset), lambda index: index
        return map(adapter._standardize_batch, build(generator(twin)))

    for name in ("_finite_generator", "_infinite_generator"):
        setattr(adapter, name, functools.partial(batches, getattr(type(adapter), name)))


def validation_epochs(model: keras.Model) -> Any:
    return model._eval_epoch_iterator


def set_validation_epochs(model: keras.Model, epochs: Any) -> None:
    model._eval_epoch_iterator = epochs


def step_function(model: keras.Model, step: Callable[[Any], Any]) -> Callable[[Iterator[Any]], Any]:
    """Traces `step`, unless the model runs eagerly, and calls it on `steps_per_execution` batches."""
    return model._make_function(step)


@functools.cache
def traces_element_specs() -> bool:
    """Whether Keras traces a step for a data set's element spec, as 3.9 does, or for a batch's shapes."""
    seen = []

    def step(rows: tf.Tensor) -> tf.Tensor:
        seen.append(rows.shape[0])
        return rows

    model = keras.Model(name="probe")  # A name of its own leaves Keras's numbering of models alone.
    step_function(model, step)(iter(tf.data.Dataset.range(1).batch(2)))
    return seen[0] is None


def require_compiled(model: keras.Model, method: str) -> None:
    model._assert_compile_called(method)


def is_validation_due(model: keras.Model, epoch: int, frequency: Any) -> bool:
    return model._should_eval(epoch, frequency)


def restored_epoch(model: keras.Model) -> int | None:
    """Where `BackupAndRestore` wants `fit` to begin."""
    return model._initial_epoch


def final_logs(model: keras.Model, latest: Any) -> Any:
    """The metrics' results, unless the `latest` step has returned something else."""
    return model._get_metrics_result_or_logs(latest)


def as_results(model: keras.Model, logs: dict[str, Any]) -> Any:
    """What `evaluate` returns without `return_dict`."""
    return model._flatten_metrics_in_order(logs)


def join_predictions(parts: list[Any]) -> Any:
    return keras_trainer.convert_to_np_if_not_ragged(keras_trainer.potentially_ragged_concat(parts))


def plain_logs(logs: Any) -> dict[str, Any]:
    """As callbacks get them: flat, and with Python's numbers."""
    return python_utils.pythonify_logs(logs)
