"""A summary of the batches that a fit has read from a stream, for a rerun to compare."""

from typing import Any

import keras
import tensorflow as tf

from hvdtrain.keras_client import summaries
from hvdtrain.keras_client.batches import Held, tensors_in
from hvdtrain.keras_client.summaries import Summary
from hvdtrain.patches import pipelines
from hvdtrain.patches.keras_classes import classes

#: How many values of each tensor are sampled. That is all of a batch's labels, tokens or table rows.
_SAMPLED = 1 << 16


class DataRead:
    """Summarizes a stream's batches, and sets `differs` if they are not those of the stored fit.

    Only the first epoch is covered, since later ones repeat its examples, possibly in an order that depends
    on threads. The exception is a pipeline with no randomness in which each epoch continues where the last
    one stopped: that is covered to the end.
    """

    def __init__(self) -> None:
        self._is_endless = False
        self._batches, self._total, self._has_ended = 0, Summary(0, 0.0, 0.0, 0.0), False
        #: The summary of the first batch, which shows whether the data repeat from run to run at all.
        self._first: list[Summary] = []
        self._earlier: dict[str, Any] | None = None
        self.differs = False

    def follow(self, given: Any, *, goes_on: bool) -> None:
        self._is_endless = (
            goes_on and isinstance(given, tf.data.Dataset) and not pipelines.may_be_random(given)
        )

    @property
    def stored(self) -> dict[str, Any]:
        """What goes into a checkpoint."""
        own = {"batches": self._batches, "total": self._total, "first": self._first, "ended": self._has_ended}
        return self._earlier or own

    def expect(self, earlier: dict[str, Any] | None) -> None:
        self._earlier = earlier if earlier and earlier["batches"] else None

    def add(self, item: Any) -> None:
        if self._has_ended:
            return
        parts = summaries.of_arrays(tensors_in(item.shard.own if isinstance(item, Held) else item), _SAMPLED)
        for part in parts:
            self._total = summaries.joined(self._total, part)
        self._batches, self._first = self._batches + 1, self._first or parts
        if not (earlier := self._earlier):
            return
        if self._batches == 1 and not summaries.are_alike(earlier["first"], parts, exactly=True):
            self._earlier = None
        elif self._batches == earlier["batches"]:
            self.differs = not summaries.are_alike([earlier["total"]], [self._total], exactly=True)
            self._earlier = earlier if earlier["ended"] else None
        elif self._batches > earlier["batches"]:
            self.differs = True

    def end_epoch(self) -> None:
        if not (self._is_endless or self._has_ended):
            self.differs |= bool(self._earlier and self._batches < self._earlier["batches"])
            self._has_ended = True

    def give_up(self) -> None:
        """Stop comparing, because the remaining batches are skipped without being read."""
        self._has_ended = True


def can_be_summarized(given: Any) -> bool:
    """Whether the data's batches can be summarized for a rerun.

    Arrays need no such summary, as they are compared whole. Threads that draw random numbers give different
    batches in each run.
    """
    if isinstance(given, tf.data.Dataset):
        is_parallel = any(map(pipelines.parallel_calls, pipelines.nodes(given)))
        return not (pipelines.is_unordered(given) or (is_parallel and pipelines.may_be_random(given)))
    if isinstance(given, classes("utils.Sequence")):
        return getattr(given, "workers", 1) <= 1
    return not are_arrays(given)


def are_arrays(data: Any) -> bool:
    return data is not None and all(hasattr(each, "__array__") for each in keras.tree.flatten(data))
