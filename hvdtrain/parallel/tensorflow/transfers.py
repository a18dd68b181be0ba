"""Moves a step's inputs to the GPU, and its results back, without making the training thread wait.

TensorFlow starts a copy in either direction only after all the work that was already queued on the GPU. So a
step's input must be sent before the previous step is queued, and its result must be requested before the next
step is queued. Background threads do both.
"""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

T = TypeVar("T")

#: With only one input ahead, its copy would race with the launch of the step before it.
STEPS_AHEAD = 2
_fetching = ThreadPoolExecutor(1, "hvdtrain-fetch")


def to_device(tensors: T) -> T:
    """Copy a structure's tensors to this rank's GPU. TensorFlow keeps strings and int32 on the host."""
    with tf.device("GPU:0" if tf.config.list_logical_devices("GPU") else "CPU:0"):
        return tf.nest.map_structure(_copied, tensors)


def _copied(part: Any) -> Any:
    return tf.identity(part) if isinstance(part, tf.Tensor) else part


def ahead(items: Iterator[T]) -> Generator[T, None, None]:
    """Yield the items of an endless iterator, which another thread reads ahead. Close the result to stop."""
    pool = ThreadPoolExecutor(1, "hvdtrain-upload")
    try:
        coming = deque(pool.submit(next, items) for _ in range(STEPS_AHEAD))
        while True:
            coming.append(pool.submit(next, items))
            yield coming.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def fetch_later(tensor: tf.Tensor) -> Future[np.ndarray]:
    return _fetching.submit(tensor.numpy)
