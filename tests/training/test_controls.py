"""Optimizers, precision, stop rules, fine-tuning and the run folder's files, on two ranks."""

import csv
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.commands import hvdtrain
from tests.ranks import extra, slow

OPTIMIZERS = ["sgd", "momentum", "Nesterov", "ADAM", "AdamW", "adadelta", "adagrad", "Ftrl", "RMSProp"]


def with_optimizer(train, name):
    return train(f"plain --optimizer {name} --epochs 4 --summary-csv all.csv")


@pytest.fixture
def full(train):
    return train("noisy --epochs 6 -q 1 --timeline trace.json --profile 2:3 --keep-checkpoints 2")


@pytest.mark.parametrize(
    "name", [{"momentum": str, "adamw": extra, "rmsprop": extra}.get(name, slow)(name) for name in OPTIMIZERS]
)
def test_every_optimizer_lowers_the_loss(train, name):
    losses = with_optimizer(train, name).column("train_loss", "epochs")
    assert losses[-1] < 0.8 * losses[0]


@pytest.mark.parametrize(
    ("flags", "like", "tolerance"),
    [
        ("--precision mixed_float16", "momentum", 0.01),
        extra("--precision mixed_bfloat16", "momentum", 0.03),
        extra("--xla", "momentum", 1e-4),
        extra("--optimizer nesterov -q 16", "Nesterov", 0.01),
    ],
)
def test_other_arithmetic_follows_float32(train, flags, like, tolerance):
    expected = with_optimizer(train, like).summary["val_loss"]
    assert train(f"plain --epochs 4 {flags}").summary["val_loss"] == pytest.approx(expected, rel=tolerance)


@pytest.mark.slow
def test_low_bit_codes_with_an_optimizer_that_follows_them_get_a_warning(train, full):
    run = train("plain --optimizer rmsprop -q 1 --max-steps 1")
    assert "1-bit codes may train worse with rmsprop" in run.output
    assert "may train worse" not in full.output


def test_the_target_stops_the_run_at_the_first_evaluation_that_meets_it(train):
    run = train("plain --epochs 50 --target-accuracy 70% --eval-every 3")
    *earlier, last = run.column("val_accuracy", "epochs")
    assert max(earlier) < 0.7 <= last == pytest.approx(run.summary["val_accuracy"])
    assert run.summary["stop_reason"] == "target_accuracy"


@pytest.mark.extra
def test_the_time_limit_stops_the_run(train):
    summary = train("plain --epochs 100000 --time-limit 1").summary
    assert summary["stop_reason"] == "time_limit"
    assert summary["seconds"] >= 1


@pytest.mark.extra
def test_fine_tuning_starts_from_the_saved_weights(train, full):
    tuned = train(f"noisy --init-from {full.folder} --max-steps 1")
    assert tuned.column("loss")[0] < 0.5 * full.column("loss")[0]
    new_head = train(
        f"noisy --init-from {full.folder}/model.keras --num-classes 4 --max-steps 1 --learning-rate 1e-9"
    )
    assert "with a new head for 4 classes" in new_head.output
    np.testing.assert_allclose(new_head.arrays()["model/0"], full.arrays()["model/0"], atol=1e-6)
    assert "(192, 32), not (192, 33)" in train(f"wider --init-from {full.folder}", status=2).output


def test_one_ranks_overflow_skips_the_step_everywhere(train):
    before, after = (train(f"stumbling -q 1 --max-steps {steps}") for steps in (2, 3))
    assert list(after.column("skipped")) == [0, 0, 1]
    assert after.summary["weights_sha256"] == before.summary["weights_sha256"]
    for part in ("rank-0", "rank-1"):
        old, new = before.arrays(part), after.arrays(part)
        residuals = [name for name in old if name.startswith("residual/")]
        assert any([old.pop(name).any() for name in residuals])
        assert not any([new.pop(name).any() for name in residuals])
        np.testing.assert_equal(new, old)


@pytest.mark.slow
def test_a_run_that_keeps_skipping_fails(train):
    run = train("diverging --epochs 10", status=1)
    assert "the last 20 steps, up to step 22, all had non-finite gradients" in run.output


def test_drifting_replicas_are_caught_before_they_are_saved(train):
    run = train("drifting", status=1)
    assert "at step 2 the weights of rank 1 on" in run.output
    assert not list((run.folder / "checkpoints").glob("step-*"))


def test_the_run_folder(full):
    run = full
    config = json.loads((run.folder / "config.json").read_text())
    assert config["settings"]["quantization_bits"] == 1
    assert {"hvdtrain", "tensorflow", "keras", "mpi"} <= config["versions"].keys()
    assert run.column("bytes_sent").sum() == run.summary["bytes_sent"] > 0
    assert list(run.column("rank", "times")) == [0, 1] * 6
    assert "rank 1 of 2" in (run.folder / "logs/rank-1.log").read_text()
    best = int(
        max(run.table("epochs"), key=lambda row: (float(row["val_accuracy"]), int(row["step"])))["step"]
    )
    assert {int(path.name[5:]) for path in run.folder.glob("checkpoints/step-*")} == {35, 42, best}
    assert {int(path.stem[5:]) for path in run.folder.glob("checkpoints/rank-1/*")} == {35, 42, best}
    assert list(run.folder.glob("tensorboard/plugins/profile/*/*.xplane.pb"))


def test_tensorboard_reads_the_scalars(train):
    run = with_optimizer(train, "momentum")
    events = EventAccumulator(str(run.folder / "tensorboard")).Reload()
    losses = [event.value for event in events.Scalars("train/loss")]
    np.testing.assert_allclose(losses, run.column("loss"), rtol=1e-6)
    assert [event.step for event in events.Scalars("val/accuracy")] == [7, 14, 21, 28]


@pytest.mark.slow
def test_the_summary_csv_has_a_row_per_run(train):
    runs = {name: with_optimizer(train, name).folder for name in OPTIMIZERS}
    with (runs["sgd"].parent / "all.csv").open() as file:
        rows = [(row["run"], row["optimizer"], row["world_size"]) for row in csv.DictReader(file)]
    assert sorted(rows) == sorted((str(folder), name.lower(), "2") for name, folder in runs.items())


def test_the_timeline_has_both_ranks_on_one_clock(full):
    events = json.loads((full.folder.parent / "trace.json").read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]
    for rank in (0, 1):
        names = {span["name"].split()[0] for span in spans if span["pid"] == rank}
        assert {"input", "forward", "backprop", "encode", "transfer", "decode"} <= names
    # Neither rank can end a step before the other has begun it.
    first, second = (span for span in spans if span["name"] == "step 9")
    assert max(first["ts"], second["ts"]) < min(first["ts"] + first["dur"], second["ts"] + second["dur"])


_WITHOUT_HVDTRAIN = """
import json, sys
from pathlib import Path
sys.modules["hvdtrain"] = None
import keras, numpy as np, tensorflow as tf
run, files = sys.argv[1], sys.argv[2:]
contents = [Path(file).read_bytes() for file in files]
pixels = tf.stack([tf.io.decode_png(content, 3) for content in contents])
logits = keras.saving.load_model(f"{run}/model.keras")(tf.cast(pixels, tf.float32) / 255)
saved = tf.saved_model.load(f"{run}/saved_model")
served = saved.signatures["serving_default"](files=tf.constant(contents))
np.testing.assert_allclose(served["probabilities"], tf.nn.softmax(logits), atol=1e-5)
np.testing.assert_allclose(saved.from_pixels(pixels)["probabilities"], served["probabilities"], atol=1e-6)
print(json.dumps([name.decode() for name in served["class_names"].numpy()]))
"""


@pytest.mark.extra
def test_the_reported_accuracy_is_that_of_the_saved_exported_and_predicting_model(full, images, tmp_path):
    folder, files = shutil.copytree(full.folder, tmp_path / "run"), sorted(images.glob("val/*/*.png"))
    assert hvdtrain("export", folder, ranks=1)[0] == 0
    command = [sys.executable, "-c", _WITHOUT_HVDTRAIN, folder, *files]
    names = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=200).stdout)
    right = [name == file.parent.name for name, file in zip(names, files, strict=True)]
    assert np.mean(right) == pytest.approx(full.summary["val_accuracy"])
    status, output = hvdtrain("predict", folder, images / "train/digit 7/7.png", *files, ranks=1)
    error, *lines = output.splitlines()
    assert status == 2 and "7.png" in error
    assert [line.split("\t")[1] for line in lines] == names


@pytest.mark.extra
def test_evaluate_scores_the_best_checkpoint_on_another_number_of_ranks(full):
    status, output = hvdtrain("evaluate", full.folder, "--checkpoint", "best", "--json", ranks=3)
    assert status == 0, output
    scores = json.loads(output)
    (row,) = (row for row in full.table("epochs") if int(row["step"]) == scores["step"])
    assert scores["val_examples"] == 41
    assert scores["val_accuracy"] == pytest.approx(full.column("val_accuracy", "epochs").max())
    assert scores["val_loss"] == pytest.approx(float(row["val_loss"]), rel=1e-5)
