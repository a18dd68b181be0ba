"""Detects replicas that have drifted apart, by comparing checksums of their weights."""

import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from hvdtrain import job as jobs
from hvdtrain.cluster import failure
from hvdtrain.errors import HvdtrainError
from hvdtrain.job.sync import JoinFiller, Request, SyncPriority, after, describe
from hvdtrain.parallel.tensorflow.graph_errors import on_host, run_after_the_call
from hvdtrain.patches import compat
from hvdtrain.patches.compat import variable_id

#: From this exchange on, a difference is an error at once. Horovod scripts broadcast their weights only after
#: the first step, which may hold several exchanges. So an earlier difference is an error only if it lasts
#: until this exchange, or until the end of the script.
FIRST_CHECK = 16
#: The next check is due after this many times the duration of the last one, which bounds the checks' cost.
_CHECK_INTERVAL_FACTOR = 200
_CAUSES = (
    "Likely causes: the starting weights were not broadcast (BroadcastGlobalVariablesCallback, "
    "broadcast_variables); an optimizer is not wrapped in DistributedOptimizer, as after a second compile; "
    "the learning rate or the optimizer's state differs, as when a callback acts on one rank, or on metrics "
    "without MetricAverageCallback; weights were loaded or set on one rank. If the variable is meant to "
    "differ, name it with register_local_var, or turn this check off with hvd.init(check_replicas=False)"
)


def check_replicas(variables: Iterable[Any]) -> None:
    """Raise on every rank unless all hold bit-identical `variables`, such as `model.trainable_variables`."""
    variables = list(variables)
    jobs.current().synchronizer.sync(f"check_replicas of {describe(variables)}")
    compare(variables)


def shared(variables: Iterable[Any]) -> list[Any]:
    return [variable for variable in variables if variable_id(variable) not in jobs.current().local_ids]


def compare(variables: Sequence[Any], values: Sequence[Any] | None = None) -> None:
    """Compare the variables. The caller must just have synchronized the ranks."""
    message = (
        f"the replicas have drifted apart in {{count}} of {len(variables)} variables: {{name}} on {{ranks}} "
        f"differs from rank 0's. {_CAUSES}"
    )
    jobs.current().replica.check(variables, message, values)


@dataclass
class _Doubts:
    """What the end of the script must look into."""

    #: The variables of each watch whose last comparison found a difference. They are kept alive until then.
    differing: dict["Watch", list[tf.Variable]] = field(default_factory=dict)
    #: For the id of each variable that `join` could not bring up to date, the ranks that lack its updates.
    stale: dict[str, str] = field(default_factory=dict)


doubts: Callable[[], _Doubts] = jobs.per_job(_Doubts)


def check_before_shutdown() -> None:
    """Arrange for `check_at_the_end`. All ranks must call this together."""
    if check_at_the_end not in (functions := jobs.current().on_success):
        functions.insert(0, check_at_the_end)


def note_agreement(variables: Iterable[Any]) -> None:
    """Record that all ranks have the same values of these variables."""
    ids, known = set(map(variable_id, variables)), doubts()
    known.stale = {key: ranks for key, ranks in known.stale.items() if key not in ids}
    for own in known.differing.values():
        own[:] = [each for each in own if variable_id(each) not in ids]


def check_at_the_end() -> None:
    """Raise if weights that differed at their last exchange still do, or if `join` has left a rank behind."""
    job, differing, stale = jobs.current(), doubts().differing, doubts().stale
    variables, behind = [each for own in differing.values() for each in shared(own)], list(stale.values())
    differing.clear()
    stale.clear()
    failure.flush_output()
    place = f"the last replica check, of {describe(variables)}"
    if not job.synchronizer.sync(place, priority=SyncPriority.EXPECTED).full:
        return
    # These errors are not marked as agreed. They then abort the job, which is the only way to set its exit
    # status once Python has begun to exit.
    if ranks := next((own[0] for own in job.world.allgather(behind) if own), None):
        raise HvdtrainError(
            f"{ranks} took no step before hvd.join(), and so never got the trained weights. Call "
            "hvd.broadcast_variables(model.variables, root_rank=hvd.join()), or give every rank a batch"
        )
    try:
        if variables:
            compare(variables)
    except HvdtrainError as error:
        raise HvdtrainError(str(error)) from None


class Watch:
    """Counts the exchanges of one list of variables, and compares them before some of those."""

    @classmethod
    def of(cls, variables: Sequence[tf.Variable]) -> "Watch":
        """Return the watch for these variables. It is cached, as a script makes a new tape at every step."""
        key, known = tuple(map(variable_id, variables)), watches()
        if key not in known:
            known[key] = cls(variables)
            for variable in variables:
                weakref.finalize(variable, known.pop, key, None)
        return known[key]

    def __init__(self, variables: Sequence[tf.Variable]) -> None:
        self._variables = list(map(weakref.ref, variables))
        layout, counts = describe(list(variables)), watch_counts()
        counts[layout] += 1
        #: Names this watch in the same way on every rank.
        self.identity = (layout, counts[layout])
        self.exchanges = self.exchanges_at_join = 0
        self._due = float("inf")

    @property
    def variables(self) -> list[tf.Variable]:
        return shared(variable for each in self._variables if (variable := each()) is not None)

    @contextmanager
    def before(self, place: str, filler: JoinFiller) -> Iterator[Any]:
        """Synchronize before an exchange. The block gets a tensor that its later ops can wait for."""
        job, variables, is_compiled = jobs.current(), self.variables, compat.in_xla()

        def sync() -> bool:
            self.exchanges += 1
            is_early = self.exchanges < FIRST_CHECK
            # A fit makes early checks of its own.
            paused = any(is_early or fit.in_first_step for fit in job.fits)
            due = (
                self.exchanges.bit_count() == 1 or self in doubts().differing or time.monotonic() > self._due
            )
            due = due and job.checks_replicas and not paused
            request = Request.CHECK if due else Request.NONE
            checks = Request.CHECK in job.synchronizer.sync(place, request=request, filler=filler).requests
            if checks and is_compiled:
                # XLA holds its variables while it runs, so the check waits for the function to return.
                run_after_the_call(self.check_now)
            return checks

        def check(*values: tf.Tensor) -> bool:
            # Read the variables anew. Using the list above would keep them alive, and it may include one that
            # the script has since registered as local.
            named = dict(zip(ids, values, strict=True))
            current = [each for each in self.variables if variable_id(each) in named]
            self._compare(current, [named[variable_id(each)] for each in current])
            return True

        ids, done = list(map(variable_id, variables)), job.synchronizer.in_order(sync)
        if job.checks_replicas and variables and not is_compiled:
            # The graph reads the variables, because only it can tell when the last update has ended.
            done = tf.cond(
                done,
                lambda: on_host(check, [each.read_value() for each in variables], tf.bool, "check"),
                lambda: False,
            )
        with after(done):
            yield done

    def check_now(self) -> None:
        place = f"the replica check of {self.identity[0]}"
        if jobs.current().synchronizer.sync(place, priority=SyncPriority.EXPECTED).full:
            self._compare(self.variables)

    def _compare(self, variables: Sequence[Any], values: Sequence[Any] | None = None) -> None:
        job, began = jobs.current(), time.monotonic()
        # A rank that has waited in `join` since before its first step has counted less than the others.
        self.exchanges, self.identity = max(job.world.allgather((self.exchanges, self.identity)))
        layout, number = self.identity
        watch_counts()[layout] = max(watch_counts()[layout], number)
        doubts().differing.pop(self, None)
        note_agreement(variables)  # If they differ, this comparison takes the matter over.
        if self.exchanges < FIRST_CHECK:
            if any(job.replica.differing_ranks(values or variables)):
                doubts().differing[self] = list(variables)
                check_before_shutdown()
            return
        compare(variables, values)
        self._due = time.monotonic() + _CHECK_INTERVAL_FACTOR * (time.monotonic() - began)


#: Each watch by its variables' ids, and the number of watches so far for each set of shapes and types.
watches: Callable[[], dict[tuple[str, ...], Watch]] = jobs.per_job(dict)
watch_counts: Callable[[], Counter[str]] = jobs.per_job(Counter)
