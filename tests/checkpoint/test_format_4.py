"""Run folders written in format 4 must open in every later release. Never write them anew."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from hvdtrain.checkpoint import Store
from tests.commands import Run
from tests.ranks import Ranks, on

SCRIPT = Path(__file__).with_name("format-4") / "script"


@pytest.mark.extra
@on(Ranks(2, "mpi"))
def test_a_script_resumes_with_its_draws_and_what_its_callback_remembered(world):
    from tests.checkpoint.format_4_script import fit
    from tests.library.test_distribute import flat

    world.on_chief(lambda: shutil.copytree(SCRIPT, "stored"))
    last = Store(SCRIPT / "checkpoints/fit-2").last()
    assert json.loads((last.path / "manifest.json").read_text())["format_version"] == 4
    steps = os.memfd_create("steps")  # A list would be restored with the callback.
    resumed = fit("stored", lambda model: os.write(steps, b"."))
    assert os.fstat(steps).st_size == 2 and len(resumed[0]) == 16
    np.testing.assert_allclose(flat(resumed), flat(fit("unbroken")), rtol=1e-4, atol=1e-6)


def test_a_command_resumes(train):
    stored = Run(SCRIPT.with_name("command"))
    run = train("noisy --dataset digits --image-size 4 -q 2 --epochs 1", resume=stored)
    assert "resuming from step 30" in run.output and run.table()[:30] == stored.table()
