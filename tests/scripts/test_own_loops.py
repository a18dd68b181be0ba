"""A script's own tf.function is shared, and gives the numbers of plain `python`."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import keras
import numpy as np
import pytest

from hvdtrain import job as jobs
from hvdtrain.job.tally import Tally
from hvdtrain.loop_client import share_own_loops
from hvdtrain.runner.libraries import stand_in_for_strategies
from hvdtrain.sharing import divisions
from tests.library.test_distribute import flat
from tests.ranks import extra, on, slow
from tests.scripts.own_loops import LOOPS
from tests.scripts.serving import as_a_script, ranks, warnings

TWO, THREE = ranks(2), ranks(3)


@contextmanager
def sharing_own_loops(*, however_small=True):
    """Yield a list of how each call was shared."""
    calls = []
    with ExitStack() as undo:
        if however_small:
            undo.enter_context(mock.patch.multiple(divisions, _LEAST_WORK=1, _WORK_PER_VALUE=0))
        undo.enter_context(
            mock.patch.object(Tally, "count", lambda _, began, step, **rest: calls.append(step))
        )
        stand_in_for_strategies(undo)
        share_own_loops(undo, jobs.current())
        yield calls


def seeded(script):
    keras.utils.set_random_seed(0)
    return flat(script())


def run(script, *, however_small=True, **flags):
    """On rank 0, return the script's numbers, how each call was shared, and the warnings."""

    def hooked():
        with sharing_own_loops(however_small=however_small) as calls, warnings() as said:
            return seeded(script), calls, said

    return as_a_script(hooked, **flags) or (None, None, None)


def compare(world, script, tolerance=1e-4, **options):
    expected = world.on_chief(lambda: seeded(script))
    results, calls, said = run(script, **options)
    if world.is_chief:
        np.testing.assert_allclose(results, expected, rtol=tolerance, atol=tolerance)
    return world.broadcast((calls, said))


@on(extra(THREE), slow(ranks(2, "nccl")))
@pytest.mark.parametrize("kind", LOOPS)
def test_each_kind_of_loop(world, kind):
    script, names = LOOPS[kind]
    calls, said = compare(world, script)
    for name in names:
        shares = [each.work for each in calls if each.name.startswith(f"{name} (own_loops.py:")]
        assert shares and np.median(shares) > 0.8, (name, calls, said)
    assert not said or "one row" in kind, said
