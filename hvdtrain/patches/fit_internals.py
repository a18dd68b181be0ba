"""The private parts of Keras's own `fit`, `evaluate` and `predict`.

Each function that dispatches on its first argument has a variant for Keras 2, in `keras_2/`.
"""

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import singledispatch
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.tensorflow import trainer as keras_trainer
from keras.src.trainers.data_adapters import array_data_adapter, array_slicing
from keras.src.utils import python_utils

from hvdtrain.patches.patching import replaced

#: The keyword with which `fit` tells `evaluate` to use the cached iterator, `validation_epochs`.
CACHED_VALIDATION = "_use_cached_eval_dataset"
#: By the kind of step, the attribute with which a callback ends the pass. Keras 2 has only the first.
STOP_FLAGS = {"train": "stop_training", "test": "stop_evaluating", "predict": "stop_predicting"}
#: Keras 2's methods take these arguments too, which say how a `Sequence` or a generator is read.
LOADING = ("max_queue_size", "workers", "use_multiprocessing")


@singledispatch
def epochs_of(model: keras.Model, planned: range = range(1), **data: Any) -> Any:
    """Return Keras's epoch iterator. Each pass yields (first step, [last step,] iterator of batches)."""
    return keras_trainer.TFEpochIterator(
        distribute_strategy=model.distribute_strategy, steps_per_execution=model.steps_per_execution, **data
    )


@singledispatch
def epochs_fed_by(
    model: keras.Model, feed: Callable[[Any], Any], planned: range = range(1), **data: Any
) -> Any:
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


@singledispatch
def batches_in(epochs: Any) -> int | None:
    """The number of batches, if it is known. Unlike the adapter, this does not ask a PyDataset again."""
    return epochs._num_batches


@singledispatch
def goes_on_between_epochs(epochs: Any) -> bool:
    """Whether an epoch reads on from where the one before it has stopped."""
    return epochs.steps_per_epoch not in (None, batches_in(epochs))


@singledispatch
def has_run_out(epochs: Any) -> bool:
    """Whether the data ended too early, which ends a fit in Keras 2. Keras 3 starts them again."""
    return False


@singledispatch
def end_epochs(epochs: Any) -> None:
    """Call this after the last epoch, unless it was cut short. Keras 2 then tells the data of its end."""


@singledispatch
def has_own_workers(adapter: Any) -> bool:
    """Whether a PyDataset's batches are built by threads or processes of Keras's."""
    return adapter.py_dataset.workers > 1 or adapter.py_dataset.use_multiprocessing


@singledispatch
def arrays_of(adapter: Any) -> Any:
    """The inputs, labels and weights that an adapter slices. None for the adapters of other data."""
    return adapter._inputs if isinstance(adapter, array_data_adapter.ArrayDataAdapter) else None


def as_sliced(arrays: Any) -> Any:
    """The arrays as tensors, in the types and the structure that their batches get."""
    return keras.tree.lists_to_tuples(array_slicing.convert_to_sliceable(arrays, target_backend="tensorflow"))


def dataset_with_arrays(adapter: Any, arrays: Any) -> tf.data.Dataset:
    """The batches that the adapter would make of other arrays with the same number of rows."""
    with replaced(adapter, "_inputs", arrays):
        return adapter.get_tf_dataset()


class Indices:
    """A proxy for a PyDataset that returns each batch's index in place of the batch."""

    def __init__(self, dataset: keras.utils.PyDataset) -> None:
        self._dataset = dataset

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dataset, name)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> int:
        return index


@singledispatch
def build_batches_with(adapter: Any, build: Callable[[Iterator[int]], Iterator[Any]]) -> None:
    """Have a PyDataset's adapter get its batches from `build`, which gets their indices in order."""

    def batches(generator: Callable[[Any], Iterator[int]]) -> Iterator[Any]:
        twin = copy.copy(adapter)
        twin.py_dataset, twin._standardize_batch = Indices(adapter.py_dataset), lambda index: index
        return map(adapter._standardize_batch, build(generator(twin)))

    for name in ("_finite_generator", "_infinite_generator"):
        setattr(adapter, name, functools.partial(batches, getattr(type(adapter), name)))


def validation_epochs(model: keras.Model) -> Any:
    return model._eval_epoch_iterator


@singledispatch
def set_validation_epochs(model: keras.Model, epochs: Any) -> None:
    model._eval_epoch_iterator = epochs


def step_function(model: keras.Model, step: Callable[[Any], Any]) -> Callable[[Iterator[Any]], Any]:
    """Traces `step`, unless the model runs eagerly, and calls it on `steps_per_execution` batches."""
    return model._make_function(step)


@functools.cache
def _traces_element_specs() -> bool:
    """Whether Keras traces a step for a data set's element spec, as 3.9 does, or for a batch's shapes."""
    seen = []

    def step(rows: tf.Tensor) -> tf.Tensor:
        seen.append(rows.shape[0])
        return rows

    model = keras.Model(name="probe")  # A name of its own leaves Keras's numbering of models alone.
    step_function(model, step)(iter(tf.data.Dataset.range(1).batch(2)))
    return seen[0] is None


@singledispatch
def traces_specs(model: keras.Model, kind: str) -> bool:
    """Whether this kind of step is traced for the data set's element spec, and not for a batch's shapes."""
    return kind != "predict" and (model.steps_per_execution > 1 or _traces_element_specs())


@singledispatch
def reads_in_its_graph(model: keras.Model) -> bool:
    """Whether Keras's own step functions take nothing but an iterator of tf.data's."""
    return False


@singledispatch
def taking_any_iterator(model: keras.Model, function: Callable) -> Callable:
    """Let Keras's own step function take batches that have been read already."""
    return function


@singledispatch
def keras_step(model: keras.Model, kind: str) -> Callable[[Any], Any]:
    """Return the function that Keras traces. Calling it through the strategy affects AutoGraph."""
    step = getattr(model, f"{kind}_step")
    return tf.autograph.experimental.do_not_convert(lambda data: model.distribute_strategy.run(step, (data,)))


@singledispatch
def steps_per_call(model: keras.Model) -> int:
    return model.steps_per_execution


@singledispatch
def metric_variables(model: keras.Model) -> list[tf.Variable]:
    return [each.value for each in model.metrics_variables]


@singledispatch
def seed_variables(model: keras.Model) -> list[Any]:
    """The states of the layers' random numbers."""
    weights = set(map(id, model.weights))
    return [variable for variable in model.variables if id(variable) not in weights]


@singledispatch
def tracked_variables(model: keras.Model) -> list[Any]:
    """The `tf.Variable` attributes of layers that Keras itself tracks. Only Keras 2 has any."""
    return []


@singledispatch
def calling(model: keras.Model, method: str) -> AbstractContextManager:
    """Return the context in which our version of one of the model's methods runs."""
    return nullcontext()


@singledispatch
def require_compiled(model: keras.Model, method: str) -> None:
    model._assert_compile_called(method)


@singledispatch
def begin_call(model: keras.Model, kind: str) -> None:
    """Reset what Keras resets before it tells the callbacks that a pass of this kind begins."""
    setattr(model, STOP_FLAGS[kind], False)


@singledispatch
def split_off_validation(model: keras.Model, arrays: Any, share: float) -> Any:
    return array_slicing.train_validation_split(arrays, share)


@singledispatch
def new_callback_list(model: keras.Model, callbacks: Any, verbose: Any, **params: Any) -> Any:
    params |= {"add_progbar": verbose != 0, "verbose": verbose}
    return keras.callbacks.CallbackList(callbacks, model=model, **params)


def is_validation_due(model: keras.Model, epoch: int, frequency: Any) -> bool:
    return model._should_eval(epoch, frequency)


@singledispatch
def restored_epoch(model: keras.Model, epochs: Any, from_chief: Callable[[Any], Any]) -> int | None:
    """The epoch at which `BackupAndRestore` resumes. Keras 2's also sets a step, which is broadcast."""
    return model._initial_epoch


@singledispatch
def final_logs(model: keras.Model, latest: Any) -> Any:
    """The metrics' results, unless the `latest` step has returned something else."""
    return model._get_metrics_result_or_logs(latest)


@singledispatch
def as_results(model: keras.Model, logs: dict[str, Any]) -> Any:
    """What `evaluate` returns without `return_dict`."""
    return model._flatten_metrics_in_order(logs)


@singledispatch
def join_predictions(model: keras.Model, outputs: list[Any]) -> Any:
    """What `predict` returns, given each batch's outputs."""

    def join(*parts: Any) -> Any:
        return keras_trainer.convert_to_np_if_not_ragged(keras_trainer.potentially_ragged_concat(list(parts)))

    return keras.tree.map_structure(join, *outputs)


@singledispatch
def plain_logs(model: keras.Model, logs: Any) -> dict[str, Any]:
    """Convert logs to the form that callbacks get: a flat dict of Python numbers."""
    return python_utils.pythonify_logs(logs)
