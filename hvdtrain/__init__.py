"""Data-parallel training for TensorFlow and Keras 3. Importing this starts neither MPI nor TensorFlow."""

from hvdtrain.training.recipe import Recipe, Task

__version__ = "0.1.0"
__all__ = ["Recipe", "Task", "__version__"]
