"""Run folders written in format 2 must open in every later release. Never write them anew."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from hvdtrain.checkpoint import Store
from hvdtrain.cli.main import main
from tests.commands import Run
from tests.ranks import Ranks, on

SCRIPT = Run(Path(__file__).with_name("format-2") / "script")
OF_A_COMMAND = Run(Path(__file__).with_name("format-1") / "run")


@pytest.mark.extra
@on(Ranks(2, "mpi"))
def test_a_script_passes_through_its_first_fit_and_resumes_its_second(world):
    from hvdtrain.keras_client.resume import variables
    from tests.checkpoint.format_2_script import fit

    world.on_chief(lambda: shutil.copytree(SCRIPT.folder, "stored"))
    first, second = (Store(SCRIPT.folder / "checkpoints" / name).last() for name in ("", "fit-2"))
    assert json.loads((second.path / "manifest.json").read_text())["format_version"] == 2
    restored = {}

    def capture(model, *place):
        assert place[0] == 1
        if place == (1, 2, 2):
            state = variables.capture(model, with_metrics=True)
            restored.update(state.replicated | state.per_rank | state.private)

    _, histories = fit("stored", capture)
    stored = second.read("shared") | second.read(f"rank-{world.rank}")
    np.testing.assert_equal(restored, {k: v for k, v in stored.items() if not k.startswith("callbacks/")})
    assert restored["direction-residual/0"].any()
    for history, checkpoint in zip(histories, (first, second), strict=True):
        losses = [logs["val_loss"] for _, logs in checkpoint.info["fit"]["history"]]
        assert losses and history["val_loss"][: len(losses)] == losses
    # EarlyStopping has gone on counting.
    assert len(histories[1]["loss"]) == np.argmin(histories[1]["val_loss"]) + 4


def test_a_command_resumes_with_a_part_that_lies_apart(train):
    stored = Run(SCRIPT.folder.with_name("command"))
    command = "noisy --dataset digits --image-size 4 --compression rotated --epochs 1"
    run = train(command, resume=stored)
    assert "resuming from step 30" in run.output and "from the average" not in run.output
    assert run.table()[:30] == stored.table()
    assert run.summary["val_loss"] == pytest.approx(train(command).summary["val_loss"], rel=0.05)


def test_the_report_compares_a_script_with_a_command(tmp_path):
    page = tmp_path / "report.html"
    assert main(["report", str(SCRIPT.folder), str(OF_A_COMMAND.folder), "-o", str(page)]) == 0
    assert "format_2_script.py" in page.read_text()
    assert f"{OF_A_COMMAND.summary['val_accuracy']:.2%}" in page.read_text()
