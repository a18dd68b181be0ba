"""The meeting before a step, at which the ranks make sure that they hold one batch, and pass on requests."""

import logging
import time
from typing import Any

import keras
import tensorflow as tf

from hvdtrain.cluster.world import agreed
from hvdtrain.errors import InputError
from hvdtrain.horovod_api import session as sessions
from hvdtrain.horovod_api.lockstep import Request
from hvdtrain.keras_client import own_rows, slices
from hvdtrain.keras_client.state import ModelState
from hvdtrain.keras_client.ways.plan import SLICED, WHOLE, Plan
from hvdtrain.parallel.share import Rows
from hvdtrain.parallel.tensorflow import compat

log = logging.getLogger(__name__)

#: Under partial exchange, a meeting would wait behind the parts in flight. So few steps have one.
_STEPS_PER_MEETING = 20
_MISMATCH = (
    "the ranks have different batches, so they cannot share them: {}. Under distribute every rank passes "
    "all of the data, in the same order. If each is meant to have its own, pass sharded=True to distribute"
)


def mismatch(cause: str) -> Exception:
    return agreed(InputError(_MISMATCH.format(cause)))


class BatchAgreement:
    def __init__(self, state: ModelState, kind: str) -> None:
        self._state, self._kind = state, kind
        self._rows = tf.Variable([0, 1, 1], trainable=False) if state.options.is_sharded(kind) else None
        self._has_warned = self._differs = self._has_met = False
        #: Unless None, only the first batch has a meeting, and the others' fingerprints gather here.
        self.unmet: list[Any] | None = None
        #: The rows of the latest batch, over all ranks, and whether its step's way is to be checked.
        self.total, self.checks = 0, False

    def put_off_meetings(self, does: bool) -> None:
        self.unmet, self._has_met = [] if does else None, False

    def meet(self, batch: Any, plan: Plan | None, wants_check: bool) -> Any:
        """Return the batch that counts."""
        state, session, began, trains = (
            self._state,
            sessions.current(),
            time.perf_counter(),
            self._kind == "train",
        )
        world, sharded, is_sliced = session.world, self._rows is not None, bool(plan and plan.way == SLICED)
        feed, is_narrow = state.feed, bool(state.feed and state.feed.is_narrow)
        is_whole = not (feed and is_narrow) or feed.is_fresh
        if feed:
            feed.is_fresh = False
        self.checks, state.steps = plan is None and world.size > 1, state.steps + trains
        skips = (
            trains and state.options.async_strategy and is_sliced and state.steps % _STEPS_PER_MEETING != 1
        )
        if world.size == 1 or (skips and not (sharded or state.randomness or self._differs)):
            return batch
        request = state.asking | (Request.INTERRUPT if world.interrupted else Request.NONE)
        request |= Request.CHECK if wants_check and world.is_chief else Request.NONE
        inputs, labels, weights = _unpacked(batch)
        # Each rank may augment its own rows of the images in its own way, if it uses no others.
        exact = [
            x
            for x in slices.tensors_in(inputs)
            if not (trains and is_sliced and _may_be_pixels(x) and labels is not None)
        ]
        value = (
            None
            if sharded
            else (int(slices.rows_in(batch)), slices.fingerprint([labels, weights, exact] * is_whole))
        )
        if self.unmet is not None and self._has_met and not self._differs:
            self.unmet.append(value)
            return batch
        self._has_met = True
        meeting = session.lockstep.meet(
            f"a {self._kind} step", request=request, value=value, clock=state.clock
        )
        state.asked, state.heard_clock = state.asked | meeting.requests, meeting.clock
        self.checks |= Request.CHECK in meeting.requests
        if not meeting.same and is_narrow:
            raise mismatch("they were equal at first, so one rank has read the data more often")
        if not meeting.same:
            batch = self._take_the_chiefs(batch, inputs if labels is None else labels)
        elif not is_whole and (self.checks or not is_sliced):
            batch = own_rows.completed(batch)
        state.meter.wait_seconds += (time.perf_counter() - began) * trains
        return batch

    def _take_the_chiefs(self, batch: Any, labels: Any) -> Any:
        session, state, self._differs = sessions.current(), self._state, True
        own = slices.fingerprint(labels), state.randomness, compat.global_seed()
        marks, causes, seeds = map(set, zip(*session.world.allgather(own), strict=True))
        if len(marks) > 1 and not (state.options.follows_chief or (len(causes) == 1 and state.randomness)):
            if seeds == {None}:
                cause = "if they are made at random, call keras.utils.set_random_seed(0) first"
            elif len(seeds) > 1:
                cause = "keras.utils.set_random_seed was given another seed on each rank"
            else:
                cause = "set_random_seed has one seed, so the ranks' data differ, or a seed of their own does"
            raise mismatch(cause)
        if session.world.is_chief and not session.has_warned_of_unequal_batches:
            session.has_warned_of_unequal_batches = True
            cause = state.randomness.partition("\n")[0] or "they are made at random"
            log.warning(
                "the ranks' batches differ, as %s. Rank 0's count, and it sends them to the others", cause
            )
        with session.world.long_phase("sending rank 0's batch"):
            return session.world.broadcast(batch)

    def settle(self, batch: Any, plan: Plan | None) -> tuple[str, Any]:
        """Return the way for this batch, and what the step is to be given."""
        world, way = sessions.current().world, plan.way if plan else WHOLE
        self.total = own = int(slices.rows_in(batch))
        if self._state.feed and way == SLICED and not self._differs:
            self._state.feed.narrow()
        if self._rows is None or world.size == 1:
            return WHOLE if way == SLICED and not slices.has_rows(batch) else way, batch
        own *= not self._state.exhausted
        counts, shapes = zip(
            *world.allgather((own, _row_shapes(batch) if own and way != SLICED else None)), strict=True
        )
        self.total = sum(counts)
        if len(set(filter(None, shapes))) == 1:
            return way, slices.joined([batch if own else None])[0]
        if way != SLICED and world.is_chief and not self._has_warned:
            self._has_warned = True
            log.warning(
                "the ranks' batches differ in shape and cannot be joined, so their results are averaged"
            )
        self._rows.assign([sum(counts[: world.rank]), own, self.total])
        return SLICED, batch

    def sharded_rows(self) -> Rows:
        assert self._rows is not None
        return Rows(*(self._rows.numpy().tolist() if tf.executing_eagerly() else tf.unstack(self._rows)))


def _unpacked(batch: Any) -> tuple[Any, Any, Any]:
    """A script's own step may take a batch of more than three parts."""
    is_long = isinstance(batch, tuple | list) and len(batch) > 3
    return (batch, None, None) if is_long else keras.utils.unpack_x_y_sample_weight(batch)


def _may_be_pixels(tensor: Any) -> bool:
    return tensor.dtype.is_floating or tensor.dtype == tf.uint8


def _row_shapes(batch: Any) -> str:
    return str([each.shape[1:] for each in slices.tensors_in(batch) if each.shape.rank])
