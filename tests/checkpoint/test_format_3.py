"""Run folders written in format 3 must open in every later release. Never write them anew."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from hvdtrain.checkpoint import Store
from tests.commands import Run
from tests.ranks import Ranks, on

SCRIPT = Path(__file__).with_name("format-3") / "script"


@pytest.mark.extra
@on(Ranks(2, "mpi"))
def test_a_loop_of_fits_with_frozen_weights_resumes_in_its_last(world):
    from hvdtrain.keras_client.resume import variables
    from tests.checkpoint.format_3_script import fit

    world.on_chief(lambda: shutil.copytree(SCRIPT, "stored"))
    fits = [Store(SCRIPT / "checkpoints" / name).last() for name in ("", "fit-2", "fit-3", "fit-4")]
    assert json.loads((fits[3].path / "manifest.json").read_text())["format_version"] == 3
    assert "superseded_by" in fits[0].info and fits[3].info["frozen"]
    taken, restored = [], {}

    def capture(model, steps):
        if steps == 30:
            state = variables.capture(model, with_metrics=True)
            restored.update(state.replicated | state.per_rank | state.private)
        taken.append(steps)

    _, histories = fit("stored", capture)
    # The first two fits have lost their weights, and so are trained again.
    assert taken == [*range(16), 30, 31]
    stored = fits[3].read("shared") | fits[3].read(f"rank-{world.rank}")
    for name in (each for each in stored if not each.startswith("callbacks/")):
        np.testing.assert_equal(restored[name], stored[name])
    for history, checkpoint in zip(histories, fits, strict=True):
        losses = [logs["loss"] for _, logs in checkpoint.info["fit"]["history"]]
        assert losses and history["loss"][: len(losses)] == pytest.approx(losses, rel=1e-4)


def test_a_command_resumes(train):
    stored = Run(SCRIPT.with_name("command"))
    command = "noisy --dataset digits --image-size 4 -q 2 --epochs 1"
    run = train(command, resume=stored)
    assert "resuming from step 30" in run.output and run.table()[:30] == stored.table()
    assert run.summary["val_loss"] == pytest.approx(train(command).summary["val_loss"], rel=0.05)
