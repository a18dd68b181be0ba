"""`predict`, `evaluate`'s account of each class, and `--freeze`."""

import csv
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support

from hvdtrain.checkpoint import Store
from tests.commands import TINY, hvdtrain
from tests.data import samples
from tests.ranks import extra


@pytest.fixture
def run(train):
    return train("plain")


def predicted(run, path, *argv, ranks=2, status=0):
    result, output = hvdtrain("predict", run.folder, *argv, "--csv", path, ranks=ranks)
    assert result == status, output
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_evaluate_and_the_runs_record_agree_with_the_predictions(run, images, tmp_path):
    rows = predicted(run, tmp_path / "out.csv", images / "val")
    assert [row["file"] for row in rows] == sorted(map(str, images.glob("val/*/*")))
    true, taken = [row["file"].split("/")[-2] for row in rows], [row["class"] for row in rows]
    scores = json.loads(hvdtrain("evaluate", run.folder, "--json")[1])
    names = [each["class"] for each in scores["classes"]]
    theirs = precision_recall_fscore_support(true, taken, labels=names, zero_division=np.nan)
    ours = [[each[key] for each in scores["classes"]] for key in ("precision", "recall", "examples")]
    np.testing.assert_allclose(np.array(ours, float), [theirs[0], theirs[1], theirs[3]])

    matrix, record = (
        confusion_matrix(true, taken, labels=names),
        json.loads((run.folder / "mistakes.json").read_text()),
    )
    assert record["counts"] == [[a, b, matrix[a, b]] for a, b in np.argwhere(matrix).tolist()]
    np.fill_diagonal(matrix, 0)
    assert scores["confusions"][0]["count"] == matrix.max() > 0
    wrong = [row for row, name in zip(rows, true, strict=True) if row["class"] != name]
    wrong.sort(key=lambda row: -float(row["probability"]))
    assert [each["image"] for each in record["worst"]] == [row["file"] for row in wrong[:24]]


@pytest.mark.parametrize("ranks", [2, extra(3)])
def test_the_order_holds_over_many_batches_and_bad_files_get_rows(run, images, tmp_path, ranks):
    originals = sorted(images.glob("val/*/*"))
    (tmp_path / "many").mkdir()
    for index in range(1100):
        (tmp_path / f"many/{index:04}.png").symlink_to(originals[index % len(originals)])
    bad = samples.write(tmp_path / "many/0300 bad.png", "<html>")
    given = (tmp_path / "gone.png", tmp_path / "many", *originals)
    gone, *rows = predicted(run, tmp_path / "out.csv", *given, "--top", 2, ranks=ranks, status=2)
    assert (gone["class"], gone["error"]) == ("", "No such file or directory")
    assert rows.pop(300) == dict.fromkeys(gone, "") | {
        "file": str(bad),
        "error": "it is not an image in a known format",
    }
    assert [row["file"] for row in rows[:1100]] == [
        f"{tmp_path}/many/{index:04}.png" for index in range(1100)
    ]
    for column in ("probability", "probability_2"):
        chances = np.array([row[column] for row in rows], float)
        np.testing.assert_allclose(chances[:1100], np.resize(chances[1100:], 1100), rtol=1e-4)


def test_a_name_stays_text_and_no_other_file_is_overwritten(run, images, tmp_path):
    shutil.copy(next(images.glob("val/*/*")), tmp_path / "=1+1.png")
    assert hvdtrain("predict", run.folder, "=1+1.png", "--csv", "out.csv", cwd=tmp_path)[0] == 0
    assert (tmp_path / "out.csv").read_text().splitlines()[1].startswith("'=1+1.png,digit ")
    labels = samples.write(tmp_path / "train.csv", "id,label\n")
    status, output = hvdtrain("predict", run.folder, tmp_path, "--csv", labels)
    assert (status, labels.read_text()) == (2, "id,label\n") and "something other than predictions" in output
    status, output = hvdtrain("predict", run.folder, run.folder / "logs")
    assert status == 2 and "holds no images" in output


@pytest.mark.usefixtures("train")
def test_the_same_images_in_four_layouts_give_one_validation_result(tmp_path):
    digits = load_digits()
    # Twelve classes, which folders sort in another order than numbers.
    images, labels = np.uint8(digits.images[:300] * 15), digits.target[:300] + 2 * (np.arange(300) % 2)
    paths = samples.in_every_layout(tmp_path, (images[:200], labels[:200]), (images[200:], labels[200:]))
    flags = ("--data-dir", paths[3], "--output-dir", tmp_path / "run")
    assert hvdtrain("train", f"{TINY}:plain", *flags)[0] == 0
    results = [
        json.loads(hvdtrain("evaluate", tmp_path / "run", "--data-dir", p, "--json")[1]) for p in paths
    ]
    losses = [each.pop("val_loss") for each in results]
    assert results == results[:1] * 4 and losses == pytest.approx(losses[:1] * 4, rel=1e-6)
    assert results[0]["val_examples"] == 100 and len(results[0]["classes"]) == 12


def test_freeze_trains_only_the_last_layer(train):
    first = train("normed")
    flags = f"normed --init-from {first.folder} --freeze --num-classes 4"
    tuned = train(flags)
    before, after = (each.arrays() for each in (first, tuned))
    changed = [name for name in before if "model/" in name and not np.array_equal(before[name], after[name])]
    assert sorted(changed) == ["model/6", "model/7"]
    assert "of which 132 train" in tuned.output
    losses = tuned.column("train_loss", "epochs")
    assert losses[-1] < losses[0]
    assert "--freeze was set" in train(f"{flags} --no-freeze", resume=tuned, status=2).output
    assert "needs --init-from" in train("normed --freeze", status=2).output


@pytest.mark.extra
def test_someone_else_s_recipe_is_not_run_unasked(run, tmp_path):
    theirs, mark = shutil.copytree(run.folder, tmp_path / "theirs"), tmp_path / "ran"
    (tmp_path / "recipe.py").write_text(f"open({str(mark)!r}, 'w').close()\n{Path(TINY).read_text()}")
    store = Store(theirs / "checkpoints")
    store.amend(store.last().step, {"recipe_reference": f"{tmp_path}/recipe.py:plain"}, None)
    status, output = hvdtrain("evaluate", theirs)
    assert status == 2 and "--recipe" in output and not mark.exists()
    assert hvdtrain("evaluate", theirs, "--recipe", f"{tmp_path}/recipe.py:plain")[0] == 0 and mark.exists()


@pytest.mark.extra
def test_an_edited_recipe_does_not_resume(tmp_path):
    def train(name, source):
        (tmp_path / name).write_text(source)
        os.utime(tmp_path / name, (1e9, 1e9))  # With one size and time, Python's cached bytecode would pass.
        flags = ("--dataset", "digits", "--image-size", 4, "--max-steps", 3, "--output-dir", "run")
        return hvdtrain("train", f"{name}:plain", *flags, cwd=tmp_path)

    source = Path(TINY).read_text()
    assert train("mine.py", source)[0] == 0
    status, output = train("mine.py", source.replace('"tanh"', '"relu"'))
    assert status == 2 and "activation" in output
