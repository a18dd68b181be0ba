"""What the README promises of `hvdtrain run` also holds on the engine that GPUs get.

The tests in `tests/scripts/` have the details, on the `mpi` engine. These take one case of each promise, so
that they can share one launch.
"""

import json
from pathlib import Path

import keras
import numpy as np
import pytest

from hvdtrain import job as jobs
from tests.library.steps import compiled, network
from tests.library.test_resuming import At, Crash, crash
from tests.ranks import extra, on
from tests.scripts import test_keras_2, test_own_loops, test_reruns, test_steps
from tests.scripts.serving import assert_like_plain_keras, ranks

pytestmark = on(extra(ranks(2, "nccl")))


def test_a_compiled_fit_has_plain_keras_s_numbers(world):
    """Keras compiles with XLA wherever there is a GPU."""

    def script():
        layers = keras.layers.BatchNormalization(), keras.layers.Dropout(0.2)
        return test_steps.use(compiled(network(*layers), jit_compile=True))

    assert not assert_like_plain_keras(script)


def test_keras_2_has_its_own_numbers(world):
    assert not assert_like_plain_keras(test_keras_2.on_arrays)


@pytest.mark.parametrize("kind", ["compiled by xla", "written for a strategy"])
def test_a_loop_of_the_script_s_own(world, kind):
    test_own_loops.test_each_kind_of_loop(world, kind)


def test_a_rerun_brings_back_callbacks_and_logs(world):
    test_reruns.test_callbacks_logs_and_draws_come_back_after_a_crash_and_after_the_end(world)


def test_a_compiled_fit_in_codes_resumes_exactly(world):
    def script(*callbacks):
        model = test_reruns.line(0.05, keras.layers.Dense(600), keras.layers.Dropout(0.1))
        model.compile(keras.optimizers.Adam(0.002), "mse", jit_compile=True)
        history = model.fit(test_reruns.X, test_reruns.Y, 8, 3, verbose=0, callbacks=list(callbacks)).history
        (strategy,) = jobs.current().replica.strategies_of(model.weights)
        assert strategy.wire.name == "q4" and history["loss"][-1] < history["loss"][0]
        return history, model.get_weights()

    flags = {"compression": "q4", "checkpoint_every": 2}
    unbroken, _ = test_reruns.run(script, "whole", **flags)
    error, _ = test_reruns.run(lambda: script(At(1, 3, crash)), **flags)
    resumed, _ = test_reruns.run(script, **flags)
    if world.is_chief:
        assert isinstance(error, Crash) and "Resuming from step 6" in Path("run/logs/rank-0.log").read_text()
        assert json.loads(Path("run/config.json").read_text())["engine"] == "nccl"
        np.testing.assert_equal(resumed, unbroken)
