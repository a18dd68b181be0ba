"""Detects replicas that have drifted apart, by comparing checksums of their weights."""

import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from hvdtrain import job as jobs
from hvdtrain.job.sync import JoinFiller, Request, SyncPriority, after, describe
from hvdtrain.parallel.tensorflow.graph_errors import on_host, run_after_the_call
from hvdtrain.patches import compat
from hvdtrain.patches.compat import variable_id

#: The first check comes at this exchange. Horovod scripts broadcast their weights only after the first step,
#: which may hold several exchanges.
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
        layout, counts = describe(list(variables)), _watch_counts()
        counts[layout] += 1
        #: Names this watch in the same way on every rank.
        self.identity = (layout, counts[layout])
        self.exchanges = 0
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
            doubled = self.exchanges >= FIRST_CHECK and self.exchanges.bit_count() == 1
            paused = any(fit.in_first_step for fit in job.fits)
            due = job.checks_replicas and not paused and (doubled or time.monotonic() > self._due)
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
        place = f"the replica check of {self.identity}"
        if jobs.current().synchronizer.sync(place, priority=SyncPriority.EXPECTED).full:
            self._compare(self.variables)

    def _compare(self, variables: Sequence[Any], values: Sequence[Any] | None = None) -> None:
        began = time.monotonic()
        compare(variables, values)
        self._due = time.monotonic() + _CHECK_INTERVAL_FACTOR * (time.monotonic() - began)


#: Each watch by its variables' ids, and the number of watches so far for each set of shapes and types.
watches: Callable[[], dict[tuple[str, ...], Watch]] = jobs.per_job(dict)
_watch_counts: Callable[[], Counter[str]] = jobs.per_job(Counter)
