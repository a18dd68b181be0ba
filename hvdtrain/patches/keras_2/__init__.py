"""The adapter for Keras 2, which is the package `tf_keras`. It is loaded only once that package has been.

The code that shares `fit`, `evaluate` and `predict` is written once. Wherever the two versions of Keras
differ, it calls a function in `fit_internals.py` or `optimizer_internals.py`. Those functions dispatch on the
type of their first argument, and the modules here register Keras 2's variants.
"""

import inspect

import tf_keras
from tf_keras.src.saving import saving_lib
from tf_keras.src.saving.legacy import save as legacy_saving

from hvdtrain.patches import keras_classes, table
from hvdtrain.patches.keras_2 import data, models, optimizers

__all__ = ["PATCHES", "data", "models", "optimizers"]

keras_classes.add_package(tf_keras)

#: Keras 2's saving functions end in these, whatever name a script has imported them by.
_SAVERS = (
    (saving_lib, "save_model"),
    (saving_lib, "save_weights_only"),
    (legacy_saving, "save_model"),
    (legacy_saving, "save_weights"),
    (tf_keras.Model, "export"),
)


def probe_signatures() -> bool:
    """Check the signatures that the hooks rely on. No op runs, as the script may yet choose its devices."""
    methods = (tf_keras.Model.fit, tf_keras.Model.evaluate, tf_keras.Model.predict)
    takes_loading = all({"x", "workers"} <= inspect.signature(each).parameters.keys() for each in methods)
    updates = (inspect.signature(each.apply_gradients) for each in optimizers.WITH_OWN_APPLY)
    takes_pairs = all(list(each.parameters)[1] == "grads_and_vars" for each in updates)
    takes_paths = all(list(inspect.signature(getattr(*each)).parameters)[1] == "filepath" for each in _SAVERS)
    return takes_loading and takes_pairs and takes_paths


PATCHES = (
    *table.model_rows(tf_keras.Model, probe_signatures, probe_signatures),
    *(
        table.Patch(
            (each, "apply_gradients"),
            "hvdtrain.updates.keras_2_hooks.apply_gradients",
            "A shared step must know its gradients, for them to travel in its wire format.",
            probe_signatures,
        )
        for each in optimizers.WITH_OWN_APPLY
    ),
    *table.saver_rows(_SAVERS, probe_signatures),
    table.Patch(
        (tf_keras.layers.BatchNormalization, "_moments"),
        "hvdtrain.parallel.sync_batch_norm.moments_in_keras_2",
        "Keras synchronizes batch norm only under tf.distribute.",
        probe_signatures,
    ),
    table.Patch(
        (tf_keras.layers.BatchNormalization, "get_config"),
        "hvdtrain.patches.keras_2.models.config_of_batch_norm",
        "Keras 2 does not save that a batch norm is synchronized, so a loaded one would not be.",
        probe_signatures,
    ),
)
