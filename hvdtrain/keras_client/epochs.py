"""A script's data, epoch by epoch, through Keras's own iterator and adapters."""

import itertools
import logging
import time
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from hvdtrain.horovod_api import session as sessions
from hvdtrain.horovod_api.lockstep import Request
from hvdtrain.keras_client import slices
from hvdtrain.keras_client.state import ModelState
from hvdtrain.parallel.tensorflow import compat

log = logging.getLogger(__name__)

#: For this long a resume reads the finished epochs' batches again. After that, each epoch is only opened.
REPLAY_SECONDS = 20.0
_CALLS_PER_MEETING = 50


class Call(NamedTuple):
    """One call of a step function: the step numbers that callbacks get, and where its batches come from."""

    first: int
    last: int
    batches: Iterator[Any]


class Epochs:
    def __init__(self, model: keras.Model, state: ModelState | None, iterator: Any) -> None:
        self._iterator, self._per_call, self._state = iterator, model.steps_per_execution, state
        self._padded = state if state and state.options.sharded and sessions.is_distributed() else None
        #: Surrounds the reading of a batch, and swallows the end of the data.
        self.reading = iterator.catch_stop_iteration
        iterator.reset()

    @property
    def length(self) -> int | None:
        return self._iterator.num_batches

    def steps_in(self, call: Call) -> int:
        return 1 if self._padded else min(self._per_call, (self.length or 2**62) - call.first)

    def calls(self) -> Iterator[Call]:
        """The next epoch's. Where its length is unknown, they go on until the caller finds no batch."""
        if self._state:
            self._state.randomness = getattr(self._iterator, "randomness", "")
        own = (Call(numbers[0], numbers[-1], batches) for *numbers, batches in self._iterator)
        return self._pad_to_longest_rank(own, self._padded) if self._padded else own

    def skip(self, call: Call) -> list[Any]:
        """Read a call's batches, and return them. There are none at the end of the data."""
        with self.reading():
            return take(call.batches, self._per_call)
        return []

    def replay(self, epochs: int) -> Any:
        """Run through finished epochs, so that shuffles and streams go on as they would. Return a batch."""
        session, sample, reading = sessions.current(), None, True
        deadline, numbers = time.monotonic() + REPLAY_SECONDS, itertools.count(1)
        with session.world.long_phase("reading the finished epochs' data"):
            for _ in range(epochs):
                for call in self.calls():
                    if reading or call.first == 0:
                        if not (batches := self.skip(call)):
                            break
                        sample = batches[0] if sample is None else sample
                    elif self.length is None or not isinstance(call.batches, tf.data.Iterator):
                        self._iterator.data_adapter.on_epoch_end()
                        break
                    if reading and next(numbers) % _CALLS_PER_MEETING == 0:
                        stop = Request.STOP if time.monotonic() > deadline else Request.NONE
                        reading = not session.lockstep.meet("reading data again", request=stop).requests
        if not reading and self._iterator.steps_per_epoch and session.world.is_chief:
            log.warning("the data take too long to read again, so they go on from an earlier place")
        return sample

    def _pad_to_longest_rank(self, calls: Iterator[Call], state: ModelState) -> Iterator[Call]:
        """One batch a call. A rank whose own data have ended repeats one, which does not count."""
        session, latest = sessions.current(), None
        batches = itertools.chain.from_iterable(itertools.takewhile(bool, map(self.skip, calls)))
        for step in itertools.count():
            batch = next(batches, None)
            request = Request.NONE if batch is None else Request.MORE
            meeting = session.lockstep.meet("taking a batch", request=request, value=request)
            if Request.MORE not in meeting.requests:
                break
            if step == 0 and not meeting.same:
                latest = next(each for each in session.world.allgather(batch) if each is not None)
            state.exhausted, latest = batch is None, latest if batch is None else batch
            yield Call(step, step, iter([latest]))
        state.exhausted = False


def iterator_for(model: keras.Model, state: ModelState | None, **data: Any) -> Any:
    """Keras's iterator. Without a seed, it still shuffles arrays alike on ranks that share their batches."""
    session = sessions.current()
    if not (state and sessions.is_distributed()) or state.options.sharded:
        return compat.epochs_of(model, **data)
    same_seed = compat.patched([compat.OP_SEEDS], lambda *_: (session.op_seed, next(session.op_numbers)))
    is_unseeded = compat.global_seed() is None and not isinstance(data["x"], tf.data.Dataset)
    with same_seed if is_unseeded else nullcontext():
        iterator = compat.epochs_of(model, **data)
    iterator.randomness = _randomness(data["x"])
    return iterator


def _randomness(data: Any) -> str:
    """Why the ranks may draw other batches from the same data. A second line tells the data apart."""
    if isinstance(data, keras.utils.PyDataset):
        return (
            "its workers draw in any order"
            if data.workers > 1
            else "it is shuffled with no seed" * (compat.global_seed() is None)
        )
    if not isinstance(data, tf.data.Dataset):
        return ""
    seeds, tensors = compat.order_of(data)
    cause = (
        "it is shuffled with no seed"
        if (0, 0) in seeds
        else "it reads in whichever order is fastest" * compat.is_unordered(data)
    )
    return "" if compat.is_sharded(data) or not cause else f"{cause}\n{slices.fingerprint(tensors)}"


def take(batches: Iterator[Any], most: int) -> list[Any]:
    """Raises StopIteration if there is none."""
    return [next(batches), *itertools.islice(batches, most - 1)]
