"""Sends a batch's rows to the GPU or to the workers while the previous step is still running."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from hvdtrain.parallel.tensorflow.transfers import to_device
from hvdtrain.sharing import Shard

_uploading = ThreadPoolExecutor(1, "hvdtrain-upload")


def upload(shard: Shard) -> Shard:
    """Copy this rank's rows to the GPU. The whole batch stays on the host, unless the step needs it."""
    return shard._replace(own=to_device(shard.own))


class NextBatch:
    """Reads one batch ahead of a step, from an iterator that nothing else reads meanwhile."""

    def __init__(self) -> None:
        self._coming: tuple[Iterator[Any], Future[Shard]] | None = None

    def request(self, batches: Iterator[Any], prepare: Callable[[Any], Shard]) -> None:
        self._coming = batches, _uploading.submit(lambda: prepare(next(batches)))

    def take(self, batches: Iterator[Any]) -> Shard | None:
        """Return the batch requested from this iterator, or None. Raise StopIteration if the data ended."""
        coming, self._coming = self._coming, None
        return coming[1].result() if coming and coming[0] is batches else None
