"""Data-parallel training for TensorFlow and Keras 3. Importing this starts neither MPI nor TensorFlow."""

import os as _os
import platform as _platform

from hvdtrain.recipe_client.recipe import Recipe, Task

# TensorFlow reads this as it loads. It turns oneDNN on by itself only on recent CPUs, though others gain too.
if (_platform.system(), _platform.machine()) == ("Linux", "x86_64"):
    _os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")

__version__ = "0.1.0"
__all__ = ["Recipe", "Task", "__version__"]
