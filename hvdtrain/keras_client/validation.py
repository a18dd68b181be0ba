"""A fit's validation, through the model's own `evaluate`, in which a subclass may prepare the data."""

from typing import Any

import keras

from hvdtrain.errors import Interrupted
from hvdtrain.job import RunningFit
from hvdtrain.keras_client.data_read import DataRead
from hvdtrain.keras_client.epochs import Epochs, iterator_for
from hvdtrain.keras_client.state import ModelState
from hvdtrain.patches import fit_internals


class Validation:
    def __init__(
        self,
        model: keras.Model,
        state: ModelState | None,
        given: dict[str, Any],
        frequency: Any,
        read: DataRead | None,
    ) -> None:
        """`given` has the arguments for `evaluate`. `read` records the batches, if the fit is stored."""
        self._model, self._state, self._given, self._frequency, self._read = (
            model,
            state,
            given,
            frequency,
            read,
        )

    def is_due(self, epoch: int) -> bool:
        return fit_internals.is_validation_due(self._model, epoch, self._frequency)

    def data(self) -> Epochs:
        """Begin a pass over the data, without evaluating the model."""
        return Epochs(self._model, self._state, self._iterator(), "test")

    def run(self, running: RunningFit, callbacks: Any, *, is_interruptible: bool) -> dict[str, Any]:
        """Validate, and return the logs. If `is_interruptible`, a pending signal may raise `Interrupted`."""
        self._iterator()
        variables, cached = (
            fit_internals.metric_variables(self._model),
            {fit_internals.CACHED_VALIDATION: True},
        )
        trained = [each.numpy() for each in variables]
        running.validating, running.is_interruptible = True, is_interruptible
        try:
            return self._model.evaluate(**self._given, callbacks=callbacks, return_dict=True, **cached)
        # Restore the training metrics, since the checkpoint will be that of the epoch's last step.
        except Interrupted:
            for variable, value in zip(variables, trained, strict=True):
                variable.assign(value)
            raise
        finally:
            running.is_interruptible = False

    def _iterator(self) -> Any:
        """Return the iterator, which is created once for all of a fit's validations, as in Keras."""
        model = self._model
        if fit_internals.validation_epochs(model) is None:
            data = {name.replace("steps", "steps_per_epoch"): value for name, value in self._given.items()}
            fit_internals.set_validation_epochs(
                model, iterator_for(model, self._state, "test", self._read, **data)
            )
        return fit_internals.validation_epochs(model)
