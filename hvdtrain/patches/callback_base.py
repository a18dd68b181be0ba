"""A base class for callbacks that serve both versions of Keras."""

import keras


class CallbackForAnyKeras(keras.callbacks.Callback):
    """Keras 2 asks each callback which batch hooks it has, so that it can skip those that none has."""

    def _implements_train_batch_hooks(self) -> bool:
        return self._overrides("batch") or self._overrides("train_batch")

    def _implements_test_batch_hooks(self) -> bool:
        return self._overrides("test_batch")

    def _implements_predict_batch_hooks(self) -> bool:
        return self._overrides("predict_batch")

    def _overrides(self, event: str) -> bool:
        hooks = f"on_{event}_begin", f"on_{event}_end"
        return any(getattr(type(self), hook) is not getattr(keras.callbacks.Callback, hook) for hook in hooks)
