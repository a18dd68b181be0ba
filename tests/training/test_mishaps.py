"""Things that happen to a run folder, a disk or a pipe."""

import csv
import json
import os
import shutil
import subprocess

import pytest

from hvdtrain.checkpoint import Store
from tests.commands import TINY, Run, hvdtrain
from tests.launch import HVDTRAIN

pytestmark = pytest.mark.extra


def copy_of(run, folder):
    return Run(shutil.copytree(run.folder, folder / "run"))


@pytest.mark.parametrize("steps", [3, 14])
@pytest.mark.slow
def test_a_lost_config_is_written_again(train, tmp_path, steps):
    copy = copy_of(train(f"noisy --max-steps {steps}"), tmp_path)
    (copy.folder / "config.json").write_text('{"reci')
    run = train("noisy", resume=copy)
    assert run.summary["weights_sha256"] == train("noisy").summary["weights_sha256"]
    assert "versions" in (run.folder / "config.json").read_text()


def test_a_folder_deleted_mid_run_resumes_with_all_its_rows(images, tmp_path):
    run, command = Run(tmp_path / "deleted"), ("train", f"{TINY}:deleting", "--data-dir", images)
    status, output = hvdtrain(*command, "--output-dir", "deleted", cwd=tmp_path)
    assert status == 0 and "was deleted during the run" in output
    status, output = hvdtrain(*command, "--output-dir", "deleted", "--epochs", 3, cwd=tmp_path)
    assert status == 0 and "resuming from step 14" in output
    assert run.column("step").tolist() == list(range(1, 22))


@pytest.mark.slow
def test_a_rerun_writes_the_summarys_row_once(images, tmp_path):
    table, run = tmp_path / "tables/all.csv", Run(tmp_path / "run")
    command = (
        "train",
        f"{TINY}:plain",
        "--data-dir",
        images,
        "--output-dir",
        run.folder,
        "--summary-csv",
        table,
    )
    (table.parent / ".all.csv.lock").mkdir(parents=True)  # so that the row cannot be written
    assert hvdtrain(*command)[0] == 1
    (table.parent / ".all.csv.lock").rmdir()
    for _ in range(2):
        assert hvdtrain(*command)[0] == 0
        (run.folder / "summary.json").unlink()  # as if it had been killed before that
    assert [row["steps"] for row in csv.DictReader(table.read_text().splitlines())] == ["14"]


@pytest.mark.slow
def test_after_restart_the_advice_leaves_it_out(train):
    assert "The same command without --restart resumes" in train("signalling --restart", status=75).output


@pytest.mark.slow
def test_a_profile_that_cannot_be_written_costs_a_warning(train, tmp_path):
    copy = copy_of(train("noisy --max-steps 3"), tmp_path)
    (copy.folder / "tensorboard/plugins").touch()
    assert "--profile cannot write to" in train("noisy --profile 5:6", resume=copy).output


@pytest.mark.slow
def test_a_closed_pipe_does_not_end_the_run(tmp_path):
    command = [HVDTRAIN, "train", f"{TINY}:plain", "--dataset", "digits", "--progress", "bar"]
    reading, writing = os.pipe()
    with subprocess.Popen([*command, "--output-dir", tmp_path], stdout=writing) as process:
        os.close(writing)
        with open(reading) as output:
            next(line for line in output if "  output " in line)
        assert process.wait(120) == 0
    assert Run(tmp_path).summary["status"] == "complete"


def test_checkpoint_every_takes_a_time(train):
    def saved(every):
        run = train(f"noisy --checkpoint-every {every} --keep-checkpoints 99")
        return len(list(run.folder.glob("checkpoints/step-*")))

    assert saved("1h") == 2 and saved("0.0001s") >= 13


def slices_in(run):
    return json.loads((run.folder / "config.json").read_text())["balance"]["slices"]


def test_balance_gives_a_slow_rank_less_and_the_same_result(train):
    whole, stopped = train("lopsided --balance"), train("lopsided --balance --max-steps 3")
    assert " for rank 0 on " in whole.output
    fast, slow = slices_in(whole)
    assert fast + slow == 32 and fast > 2 * slow
    assert whole.weights() == pytest.approx(train("lopsided").weights(), abs=1e-5)
    resumed = train("lopsided --balance", resume=stopped)
    assert slices_in(resumed) == slices_in(stopped)


def test_a_test_set_chooses_no_checkpoint(images, tmp_path):
    data = shutil.copytree(images, tmp_path / "data")
    (data / "val").rename(data / "test")
    status, output = hvdtrain(
        "train", f"{TINY}:noisy", "--data-dir", data, "--output-dir", "run", cwd=tmp_path
    )
    assert status == 0 and "has a test set and no validation set" in output
    store = Store(tmp_path / "run/checkpoints")
    assert store.best() == store.last() and store.last().score is None
    assert Run(tmp_path / "run").summary["val_accuracy"] is not None
