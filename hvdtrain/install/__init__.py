"""Builds Horovod, which pip alone cannot do against current TensorFlow."""
