"""What a `fit` learns from its first batch before it trains: the step's digest, and its variables."""

from functools import cached_property
from typing import Any

import keras
import tensorflow as tf

from hvdtrain import job as jobs
from hvdtrain.keras_client.batches import as_tensors, first_batch, gathered
from hvdtrain.keras_client.epochs import Call, Source
from hvdtrain.keras_client.passes import Pass
from hvdtrain.keras_client.resume import step_digest
from hvdtrain.keras_client.state import ModelState
from hvdtrain.keras_client.steps import Prepared, StepFunction, step_function
from hvdtrain.sharing.batches import rows_in


class FirstStep:
    """All its methods are collective. A shared step is traced just once for them and for training."""

    def __init__(
        self, model: keras.Model, state: ModelState | None, source: Source, call: Call, item: Any
    ) -> None:
        self._model, self._state, self._source, self._call = model, state, source, call
        self._item = gathered(item)
        self.batch = as_tensors(first_batch(self._item))

    def digest(self) -> dict[str, str] | None:
        """None for an eager step, which has no graph, and for one that the model's config describes."""
        model, job = self._model, jobs.current()
        if model.run_eagerly or tf.config.functions_run_eagerly() or step_digest.is_told_by_configs(model):
            return None
        if not self._shared:
            return step_digest.digest_of(job, step_digest.trace_apart(model, self.batch), rows_in(self.batch))
        function, prepared = self._shared
        has_single_rows = prepared.rows < 2 * job.world.size  # Convolutions are then traced in another way.
        return step_digest.digest_of(
            job, function.trace(prepared), (prepared.rows, has_single_rows, model.jit_compile)
        )

    def create_variables(self) -> None:
        """An eager step creates them only as it runs, so the caller must restore what it changes."""
        if self._shared:
            function, prepared = self._shared
            function.create_variables(prepared)
        elif self._model.run_eagerly:
            self._model.train_step(self.batch)
        else:
            tf.function(self._model.train_step).get_concrete_function(self.batch)

    @cached_property
    def _shared(self) -> tuple[StepFunction, Prepared] | None:
        if not (self._state and (function := step_function(self._model, self._state, "train")[0])):
            return None
        single = Pass(self._model, self._state, "train", self._source, is_read=True)
        return function, single.prepare(function, [self._item], self._call)[0]
