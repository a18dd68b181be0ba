"""A run folder written in format 1 must open in every later release. Never write it anew."""

import json
import shutil
from pathlib import Path

import pytest

from hvdtrain.cli.main import main
from tests.training.jobs import Run, run_jobs

STORED = Run(Path(__file__).with_name("format-1") / "run")
COMMAND = "noisy --dataset digits --image-size 4 -q 1 --epochs 1"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("format-1")
    shutil.copytree(STORED.folder, folder / "stored")
    (folder / "stored/model.keras").unlink()  # so that it is made again from the checkpoint
    return run_jobs(
        2, folder, {"stored>same": f"{COMMAND} --max-steps 30", "stored>on": COMMAND, "new": COMMAND}
    )


def test_its_checkpoint_gives_the_model_that_it_gave_then(runs):
    (manifest,) = STORED.folder.glob("checkpoints/*/manifest.json")
    assert json.loads(manifest.read_text())["format_version"] == 1
    assert runs["same"].summary["weights_sha256"] == STORED.summary["weights_sha256"]


def test_it_resumes_with_each_ranks_own_state(runs):
    assert "resuming from step 30" in runs["on"].output
    assert "from its mean" not in runs["on"].output
    assert runs["on"].table()[:30] == STORED.table()
    # Another processor may round otherwise, and the codes can turn that into a flipped bit.
    assert runs["on"].summary["val_loss"] == pytest.approx(runs["new"].summary["val_loss"], rel=0.05)


def test_the_report_reads_it(tmp_path, capsys):
    assert main(["report", str(STORED.folder), "-o", str(tmp_path / "report.html")]) == 0
    assert f"{STORED.summary['val_accuracy']:.2%}" in capsys.readouterr().out
