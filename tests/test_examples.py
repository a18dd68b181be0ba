"""Each example runs on two ranks, as its header says, and learns."""

import json
import random
import re
import sys
import time

import numpy as np
import pytest

from hvdtrain.checkpoint import Store
from tests.launch import HVDTRAIN, ROOT, run_ranks, start_ranks
from tests.ranks import slow

pytestmark = pytest.mark.extra
EXAMPLES = ROOT / "examples"


@pytest.mark.parametrize(
    ("name", "least"), [("keras_fit", 0.85), slow("custom_loop", 0.85), slow("text_embeddings", 0.6)]
)
def test_script(tmp_path, name, least):
    result = run_ranks(2, sys.executable, EXAMPLES / f"{name}.py", cwd=tmp_path, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    (accuracy,) = re.findall(r"validation accuracy (\S+)", result.stdout)
    assert float(accuracy) > least


@pytest.mark.slow
def test_the_transformer_on_a_text_file(tmp_path):
    (tmp_path / "text.txt").write_text(
        "".join(f"{n % 7} bottles of bière.\r\n" for n in range(2000)), "utf-8"
    )
    flags = ["-q", 2, "--output-dir", "runs/char-transformer"]
    command = [HVDTRAIN, "run", *flags, EXAMPLES / "char_transformer.py", "text.txt"]
    result = run_ranks(2, *command, cwd=tmp_path, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    assert json.loads((tmp_path / "runs/char-transformer/summary.json").read_text())["val_accuracy"] > 0.8


@pytest.mark.slow
def test_a_gan_in_its_own_loop(tmp_path):
    command = [HVDTRAIN, "run", "--seed", 0, "--output-dir", "run", EXAMPLES / "gan_loop.py"]
    result = run_ranks(2, *command, cwd=tmp_path, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    first, *_, last = map(float, re.findall(r"distance to a real digit (\S+)", result.stdout))
    assert last < 0.75 * first
    (step,) = json.loads((tmp_path / "run/config.json").read_text())["shared"]
    assert step["work"] > 0.99


@pytest.mark.slow
def test_fine_tuning(tmp_path):
    command = [sys.executable, EXAMPLES / "fine_tune.py", "--image-size", 32, "--epochs", 2]
    result = run_ranks(2, *command, cwd=tmp_path, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    assert float(re.findall(r"validation accuracy (\S+)", result.stdout)[0]) > 0.8


@pytest.mark.slow
def test_own_recipe(tmp_path):
    recipe = f"{EXAMPLES / 'my_recipe.py'}:recipe"
    result = run_ranks(2, HVDTRAIN, "train", recipe, "--dataset", "digits", cwd=tmp_path, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    assert json.loads((tmp_path / "runs/my-recipe/summary.json").read_text())["val_accuracy"] > 0.85


#: The examples that resume, and what runs each.
RESUMABLE = {
    "char_transformer": [HVDTRAIN, "run", "--seed", 0, "--output-dir", "runs/all", "--checkpoint-every", 5],
    "fine_tune": [sys.executable],
    "keras_fit": [sys.executable],
}
ARGUMENTS = {
    "char_transformer": ["../text.txt"],
    "fine_tune": ["--image-size", 32, "--epochs", 2],
    "keras_fit": [],
}


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("name", RESUMABLE)
def test_killed_at_random_and_rerun_on_other_ranks(tmp_path, name):
    (tmp_path / "text.txt").write_text("".join(f"{n % 7} bottles of {n % 11}.\n" for n in range(3000)))
    command = [*RESUMABLE[name], EXAMPLES / f"{name}.py", *ARGUMENTS[name]]
    broken, unbroken = tmp_path / "broken", tmp_path / "unbroken"

    def finish(folder, ranks):
        result = run_ranks(ranks, *command, cwd=folder, timeout=500)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout, float(re.findall(r"validation accuracy (\S+)", result.stdout)[-1])

    broken.mkdir(), unbroken.mkdir()
    with start_ranks(2, *command, cwd=broken) as job:
        job.wait_until(lambda: list(broken.glob("runs/**/step-*/manifest.json")), 300)
        time.sleep(random.Random(name).uniform(0, 0.5))
        job.kill()
    said, accuracy = finish(broken, 3)
    assert "Resuming from" in said
    # A Horovod script's batch and rate grow with the ranks, and `auto` may choose codes.
    assert accuracy == pytest.approx(finish(unbroken, 2)[1], abs=0.05 if name == "keras_fit" else 0.011)
    if name == "char_transformer":
        ours, theirs = (
            Store(each / "runs/all/checkpoints").last().read("shared") for each in (broken, unbroken)
        )
        assert max(np.abs(ours[key] - theirs[key]).max() for key in ours if key.startswith("weights/")) < 5e-3
