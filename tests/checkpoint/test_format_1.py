"""Run folders written in format 1 must open in every later release. Never write them anew."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from hvdtrain.cli.main import main
from tests.commands import Run
from tests.ranks import Ranks, on

STORED = Run(Path(__file__).with_name("format-1") / "run")
COMMAND = "noisy --dataset digits --image-size 4 -q 1 --epochs 1"
#: Its moments are stored once for all ranks, and its residuals are of gradients.
ADAM = Run(STORED.folder.with_name("adam"))
ADAM_COMMAND = "plain --dataset digits --image-size 4 --optimizer adam -q 1 --epochs 1"


def test_its_checkpoint_gives_the_model_that_it_gave_then(train, tmp_path):
    copy = Run(shutil.copytree(STORED.folder, tmp_path / "run"))
    (copy.folder / "model.keras").unlink()  # so that it is made again from the checkpoint
    same = train(f"{COMMAND} --max-steps 30", resume=copy)
    (manifest,) = STORED.folder.glob("checkpoints/*/manifest.json")
    assert json.loads(manifest.read_text())["format_version"] == 1
    assert same.summary["weights_sha256"] == STORED.summary["weights_sha256"]


def test_it_resumes_with_each_ranks_own_state(train):
    run = train(COMMAND, resume=STORED)
    assert "resuming from step 30" in run.output
    assert "from the average" not in run.output
    assert run.table()[:30] == STORED.table()
    # Another processor may round otherwise, and the codes can turn that into a flipped bit.
    assert run.summary["val_loss"] == pytest.approx(train(COMMAND).summary["val_loss"], rel=0.05)


@pytest.mark.extra
def test_shared_adam_moments_become_each_ranks_own(train):
    run = train(f"{ADAM_COMMAND} --max-steps 31", resume=ADAM)
    stored = ADAM.arrays()
    assert run.arrays()["optimizer/updates"] == stored["optimizer/updates"] + 1 == 31
    for rank in range(2):
        own = run.arrays(f"rank-{rank}")
        for name in (name for name in stored if name.startswith("optimizer/v/")):
            assert (own[name] >= 0.998 * stored[name]).all() and stored[name].any()


def test_the_report_reads_it(tmp_path, capsys):
    assert main(["report", str(STORED.folder), "-o", str(tmp_path / "report.html")]) == 0
    assert f"{STORED.summary['val_accuracy']:.2%}" in capsys.readouterr().out


@on(Ranks(2, "mpi"))
def test_a_scripts_folder_resumes_mid_epoch_with_each_ranks_own_state(world):
    import keras

    from hvdtrain.keras_client.resume import variables
    from tests.checkpoint.format_1_script import fit

    sample, restored = Run(STORED.folder.with_name("script")), {}
    world.on_chief(lambda: shutil.copytree(sample.folder, "stored"))

    class Capture(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            if batch == 2 and not restored:
                state = variables.capture(self.model, with_metrics=True)
                restored.update(state.replicated | state.per_rank | state.private)

    (resumed, history), (unbroken, _) = fit("stored", Capture()), fit("new")
    np.testing.assert_equal(restored, sample.arrays() | sample.arrays(f"rank-{world.rank}"))
    assert restored["residual/0"].any() and len(history["loss"]) == 2
    # Another processor may round otherwise, and the codes can turn that into another level.
    for ours, theirs in zip(resumed.get_weights(), unbroken.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-3)
