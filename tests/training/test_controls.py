"""Optimizers, precision, stop rules, fine-tuning and the run folder's files, on two ranks."""

import csv
import json
import subprocess
import sys

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.launch import HVDTRAIN, run_ranks
from tests.training.jobs import run_jobs

OPTIMIZERS = ["sgd", "momentum", "Nesterov", "ADAM", "AdamW", "adadelta", "adagrad", "Ftrl", "RMSProp"]


@pytest.fixture(scope="module")
def runs(images, tmp_path_factory):
    jobs = {name: f"plain --optimizer {name} --epochs 4 --summary-csv all.csv" for name in OPTIMIZERS}
    jobs |= {
        "float16": "plain --epochs 4 --precision mixed_float16",
        "bfloat16": "plain --epochs 4 --precision mixed_bfloat16",
        "xla": "plain --epochs 4 --xla",
        "q16": "plain --epochs 4 --optimizer nesterov -q 16",
        "rmsprop-q1": "plain --optimizer rmsprop -q 1 --max-steps 1",
        "target": "plain --epochs 50 --target-accuracy 70% --eval-every 3",
        "timed": "plain --epochs 100000 --time-limit 1",
        "full": "noisy --epochs 6 -q 1 --timeline trace.json --profile 2:3 --keep-checkpoints 2",
        "tuned": "noisy --init-from full --max-steps 1",
        "new-head": "noisy --init-from full/model.keras --num-classes 4 --max-steps 1 --learning-rate 1e-9",
        "misfit": "wider --init-from full",
        "stumbling-2": "stumbling -q 1 --max-steps 2",
        "stumbling-3": "stumbling -q 1 --max-steps 3",
        "diverging": "diverging --epochs 10",
        "drifting": "drifting",
    }
    jobs = {name: f"{command} --data-dir {images}" for name, command in jobs.items()}
    return run_jobs(2, tmp_path_factory.mktemp("controls"), jobs)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_lowers_the_loss(runs, name):
    losses = runs[name].column("train_loss", "epochs")
    assert losses[-1] < 0.8 * losses[0]


@pytest.mark.parametrize(
    ("name", "like", "tolerance"),
    [
        ("float16", "momentum", 0.01),
        ("bfloat16", "momentum", 0.03),
        ("xla", "momentum", 1e-4),
        ("q16", "Nesterov", 0.01),
    ],
)
def test_other_arithmetic_follows_float32(runs, name, like, tolerance):
    assert runs[name].summary["val_loss"] == pytest.approx(runs[like].summary["val_loss"], rel=tolerance)


def test_low_bit_codes_with_an_optimizer_that_follows_them_get_a_warning(runs):
    assert "1-bit codes may train worse with rmsprop" in runs["rmsprop-q1"].output
    assert "may train worse" not in runs["full"].output


def test_the_target_stops_the_run_at_the_first_evaluation_that_meets_it(runs):
    *earlier, last = runs["target"].column("val_accuracy", "epochs")
    assert max(earlier) < 0.7 <= last == pytest.approx(runs["target"].summary["val_accuracy"])
    assert runs["target"].summary["stop_reason"] == "target_accuracy"


def test_the_time_limit_stops_the_run(runs):
    assert runs["timed"].summary["stop_reason"] == "time_limit"
    assert runs["timed"].summary["seconds"] >= 1


def test_fine_tuning_starts_from_the_saved_weights(runs):
    assert runs["tuned"].column("loss")[0] < 0.5 * runs["full"].column("loss")[0]
    assert "with a new head for 4 classes" in runs["new-head"].output
    np.testing.assert_allclose(
        runs["new-head"].arrays()["model/0"], runs["full"].arrays()["model/0"], atol=1e-6
    )
    assert runs["misfit"].status == 2
    assert "(192, 32), not (192, 33)" in runs["misfit"].output


def test_one_ranks_overflow_skips_the_step_everywhere(runs):
    before, after = runs["stumbling-2"], runs["stumbling-3"]
    assert list(after.column("skipped")) == [0, 0, 1]
    assert after.summary["weights_sha256"] == before.summary["weights_sha256"]
    for part in ("rank-0", "rank-1"):
        old, new = before.arrays(part), after.arrays(part)
        assert old.pop("exchange/residual").any() and not new.pop("exchange/residual").any()
        np.testing.assert_equal(new, old)


def test_a_run_that_keeps_skipping_fails(runs):
    assert runs["diverging"].status == 1
    assert "the last 20 steps, up to step 22, all had non-finite gradients" in runs["diverging"].output


def test_drifting_replicas_are_caught_before_they_are_saved(runs):
    assert runs["drifting"].status == 1
    assert "at step 7 the weights of rank 1 on" in runs["drifting"].output
    assert not list((runs["drifting"].folder / "checkpoints").glob("step-*"))


def test_the_run_folder(runs):
    run = runs["full"]
    config = json.loads((run.folder / "config.json").read_text())
    assert config["settings"]["quantization_bits"] == 1
    assert {"hvdtrain", "tensorflow", "keras", "mpi"} <= config["versions"].keys()
    assert run.column("bytes_sent").sum() == run.summary["bytes_sent"] > 0
    assert list(run.column("rank", "times")) == [0, 1] * 6
    assert "rank 1 of 2" in (run.folder / "logs/rank-1.log").read_text()
    best = int(
        max(run.table("epochs"), key=lambda row: (float(row["val_accuracy"]), int(row["step"])))["step"]
    )
    assert {int(path.name[5:]) for path in (run.folder / "checkpoints").iterdir()} == {35, 42, best}
    assert list(run.folder.glob("tensorboard/plugins/profile/*/*.xplane.pb"))


def test_tensorboard_reads_the_scalars(runs):
    events = EventAccumulator(str(runs["momentum"].folder / "tensorboard")).Reload()
    losses = [event.value for event in events.Scalars("train/loss")]
    np.testing.assert_allclose(losses, runs["momentum"].column("loss"), rtol=1e-6)
    assert [event.step for event in events.Scalars("val/accuracy")] == [7, 14, 21, 28]


def test_the_summary_csv_has_a_row_per_run(runs):
    with (runs["sgd"].folder.parent / "all.csv").open() as file:
        rows = [(row["run"], row["optimizer"], row["world_size"]) for row in csv.DictReader(file)]
    assert rows == [(name, name.lower(), "2") for name in OPTIMIZERS]


def test_the_timeline_has_both_ranks_on_one_clock(runs):
    events = json.loads((runs["full"].folder.parent / "trace.json").read_text())["traceEvents"]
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


def test_the_reported_accuracy_is_that_of_the_saved_exported_and_predicting_model(runs, images):
    run, files = runs["full"], sorted(images.glob("val/*/*.png"))

    def output(*command, status=0):
        done = subprocess.run(command, capture_output=True, text=True, timeout=200)
        assert done.returncode == status, done.stderr
        return done.stdout

    output(HVDTRAIN, "export", run.folder)
    names = json.loads(output(sys.executable, "-c", _WITHOUT_HVDTRAIN, run.folder, *files))
    right = [name == file.parent.name for name, file in zip(names, files, strict=True)]
    assert np.mean(right) == pytest.approx(run.summary["val_accuracy"])
    lines = output(HVDTRAIN, "predict", run.folder, images / "train/digit 7/7.png", *files, status=2)
    assert [line.split("\t")[1] for line in lines.splitlines()] == names


def test_evaluate_scores_the_best_checkpoint_on_another_number_of_ranks(runs):
    run = runs["full"]
    done = run_ranks(3, HVDTRAIN, "evaluate", run.folder, "--checkpoint", "best", "--json", timeout=200)
    assert done.returncode == 0, done.stderr
    scores = json.loads(done.stdout)
    (row,) = (row for row in run.table("epochs") if int(row["step"]) == scores["step"])
    assert scores["val_examples"] == 41
    assert scores["val_accuracy"] == pytest.approx(run.column("val_accuracy", "epochs").max())
    assert scores["val_loss"] == pytest.approx(float(row["val_loss"]), rel=1e-5)
