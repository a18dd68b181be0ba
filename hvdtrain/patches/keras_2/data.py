"""Keras 2's data handler, behind the interface of Keras 3's epoch iterator."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf
import tf_keras
from tf_keras.src.engine import data_adapter

from hvdtrain.patches import fit_internals, patching

_Build = Callable[[Iterator[int]], Iterator[Any]]


class Adapter:
    """Creates Keras 2's data handler, and plays the part of Keras 3's data adapter."""

    def __init__(self, model: tf_keras.Model, planned: range, given: dict[str, Any]) -> None:
        self.has_own_workers = given.get("workers", 1) > 1 or bool(given.get("use_multiprocessing"))
        #: Gets a `Sequence`'s indices in their order, and gives its batches.
        self.build: _Build = lambda order: map(given["x"].__getitem__, order)
        with patching.patched(
            [(data_adapter.KerasSequenceAdapter, "_handle_multiprocessing")], self._batches
        ):
            self.handler = data_adapter.get_data_handler(
                model=model,
                initial_epoch=planned.start,
                epochs=planned.stop,
                steps_per_execution=model.steps_per_execution,
                **given,
            )
        self._dataset, self.on_epoch_end = self.handler._dataset, self.handler._adapter.on_epoch_end

    def get_tf_dataset(self) -> tf.data.Dataset:
        return self._dataset

    def _batches(self, original: Callable, adapter: Any, sequence: Any, *loading: Any) -> Callable[[], Any]:
        if self.has_own_workers:
            return original(adapter, sequence, *loading)
        order = original(adapter, fit_internals.Indices(sequence), *loading)
        return lambda: self.build(order())


class Epochs:
    """Like Keras 3's epoch iterator: each pass yields (first step, last step, iterator of batches)."""

    def __init__(self, adapter: Adapter) -> None:
        self.data_adapter, self.handler = adapter, adapter.handler
        self.steps_per_epoch = self.handler._steps_per_epoch
        self.reset()

    @property
    def num_batches(self) -> int | None:
        return self.handler.inferred_steps

    def reset(self) -> None:
        self.remaining = self.handler.enumerate_epochs()

    def __iter__(self) -> Iterator[tuple[int, int, Any]]:
        handler, (_, batches) = self.handler, next(self.remaining, (None, None))
        steps = () if batches is None else handler.steps()
        return ((step, step + handler.step_increment, batches) for step in steps)

    @contextmanager
    def catch_stop_iteration(self) -> Iterator[None]:
        with self.handler.catch_stop_iteration():
            yield
        if self.num_batches == 0:
            raise ValueError("Expected input data to be non-empty.")


@fit_internals.epochs_of.register
def _epochs_of(model: tf_keras.Model, planned: range = range(1), **data: Any) -> Epochs:
    return Epochs(Adapter(model, planned, data))


@fit_internals.epochs_fed_by.register
def _epochs_fed_by(model: tf_keras.Model, feed: Callable, planned: range = range(1), **data: Any) -> Epochs:
    adapter = Adapter(model, planned, data)
    adapter.handler._dataset = feed(adapter)
    return Epochs(adapter)


@fit_internals.batches_in.register
def _batches_in(epochs: Epochs) -> int | None:
    return None if epochs.steps_per_epoch else epochs.num_batches


@fit_internals.goes_on_between_epochs.register
def _goes_on_between_epochs(epochs: Epochs) -> bool:
    return not epochs.handler._adapter.should_recreate_iterator()


@fit_internals.has_run_out.register
def _has_run_out(epochs: Epochs) -> bool:
    return epochs.handler._insufficient_data


@fit_internals.end_epochs.register
def _end_epochs(epochs: Epochs) -> None:
    next(epochs.remaining, None)


@fit_internals.arrays_of.register
def _arrays_of(adapter: Adapter) -> Any:
    """Keras 2 has copied the arrays into tensors already, so there are none left to slice in another way."""
    return () if isinstance(adapter.handler._adapter, data_adapter.TensorLikeDataAdapter) else None


@fit_internals.has_own_workers.register
def _has_own_workers(adapter: Adapter) -> bool:
    return adapter.has_own_workers


@fit_internals.build_batches_with.register
def _build_batches_with(adapter: Adapter, build: _Build) -> None:
    adapter.build = build
