"""Chooses how a pass's data reach the ranks."""

from typing import Any

import keras
import tensorflow as tf

from hvdtrain.job import Job
from hvdtrain.keras_client import own_rows
from hvdtrain.keras_client.feeding import arrays
from hvdtrain.keras_client.feeding.decoding import SharedDecoding
from hvdtrain.keras_client.feeding.py_datasets import RoundRobinBuilder
from hvdtrain.patches import fit_internals, pipelines
from hvdtrain.patches.keras_classes import classes
from hvdtrain.workers import CannotSend


class Feed:
    """Gives Keras the data to iterate over: `dataset_of` takes Keras's adapter, and returns them."""

    def __init__(self, job: Job, model: keras.Model, given: Any, *, cuts_evenly: bool) -> None:
        """`cuts_evenly` says that the ranks take equal parts of each batch."""
        self._job, self._model, self._given, self._cuts_evenly = job, model, given, cuts_evenly
        #: Whether each pass has the same rows, so that a host should cache those that it gets.
        self.rows_come_again = False
        self._shared: SharedDecoding | RoundRobinBuilder | None = None
        self._reason = ""

    def dataset_of(self, adapter: Any) -> Any:
        if isinstance(self._given, tf.data.Dataset):
            return self._from_pipeline(adapter.get_tf_dataset())
        if isinstance(self._given, classes("utils.Sequence")):
            return self._from_py_dataset(adapter)
        if fit_internals.arrays_of(adapter) is None:
            self._reason = "only rank 0 has the generator. The ranks would take turns at a PyDataset"
            return adapter.get_tf_dataset()
        self.rows_come_again = True
        return arrays.dataset_of(adapter)

    def is_shared(self) -> bool:
        return bool(self._shared and not self._shared.fallback_reason)

    def explain_the_wait(self) -> str:
        """Return why rank 0 builds all of the input, or "" if sharing that work could not help."""
        reason = self._reason or (self._shared.fallback_reason if self._shared else "")
        return reason and f"which rank 0 makes for all ranks, because {reason}"

    def _from_pipeline(self, dataset: tf.data.Dataset) -> Any:
        self.rows_come_again = not (pipelines.may_be_random(dataset) or pipelines.runs_python(dataset))
        plan = own_rows.plan_for(dataset)
        if isinstance(plan, str):
            self._reason = plan and f"of {plan}"
        elif self._cuts_evenly and not (self._model.run_eagerly or tf.config.functions_run_eagerly()):
            try:
                self._shared = SharedDecoding(
                    self._job, dataset, plan, fit_internals.steps_per_call(self._model)
                )
                return self._shared
            except CannotSend as error:
                self._reason = str(error)
        return dataset

    def _from_py_dataset(self, adapter: Any) -> tf.data.Dataset:
        if fit_internals.has_own_workers(adapter):
            self._reason = "the PyDataset has workers of its own. With workers=1 the ranks would take turns"
        else:
            self._shared = RoundRobinBuilder(self._job, self._given)
            fit_internals.build_batches_with(adapter, self._shared.batches)
        return adapter.get_tf_dataset()
