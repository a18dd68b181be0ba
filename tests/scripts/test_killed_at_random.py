"""Whole processes that are killed and run again leave the files of an unbroken run."""

import sys
from pathlib import Path

import numpy as np
import pytest

from tests.launch import HVDTRAIN, run_ranks
from tests.ranks import extra, slow

ENSEMBLE = """
import os, sys
import keras, numpy as np

x = np.random.rand(8, 3)
for member in range(int(sys.argv[1])):
    if not os.path.exists(f"{member}.npy"):
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        model.fit(x, x.sum(1), shuffle=False, verbose=0)
        np.save(f"{member}.npy", model.get_weights()[0])
"""


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("first", "count"), [extra(21, 2), slow(0, 21), slow(23, 9)])
def test_scripts_of_fits_saves_logs_and_skips(tmp_path, first, count):
    script = Path(__file__).with_name("random_scripts.py")
    done = run_ranks(1, sys.executable, script, first, count, launcher=None, cwd=tmp_path, timeout=50 * count)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count(" same\n") == count, done.stdout


@pytest.mark.extra
def test_an_unseeded_ensemble_that_skips_its_finished_members_gets_no_twins(tmp_path):
    (tmp_path / "ensemble.py").write_text(ENSEMBLE)
    for members in (1, 3):
        command = (HVDTRAIN, "run", "--output-dir", "run", "ensemble.py", members)
        done = run_ranks(1, *command, launcher=None, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
    assert "starts again, with a fresh seed" in done.stderr
    assert len({np.load(each).tobytes() for each in tmp_path.glob("*.npy")}) == 3
