"""Each example runs on two ranks, as its header says, and learns."""

import json
import re
import sys

import pytest

from tests.launch import HVDTRAIN, ROOT, run_ranks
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


def test_the_transformer_on_a_text_file(tmp_path):
    (tmp_path / "text.txt").write_text(
        "".join(f"{n % 7} bottles of bière.\r\n" for n in range(2000)), "utf-8"
    )
    flags = ["-q", 2, "--output-dir", "runs/char-transformer"]
    command = [HVDTRAIN, "run", *flags, EXAMPLES / "char_transformer.py", "text.txt"]
    result = run_ranks(2, *command, cwd=tmp_path, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    assert json.loads((tmp_path / "runs/char-transformer/summary.json").read_text())["val_accuracy"] > 0.8


def test_fine_tuning(tmp_path):
    command = [sys.executable, EXAMPLES / "fine_tune.py", "--image-size", 32, "--epochs", 2]
    result = run_ranks(2, *command, cwd=tmp_path, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    assert float(re.findall(r"validation accuracy (\S+)", result.stdout)[0]) > 0.8


def test_own_recipe(tmp_path):
    recipe = f"{EXAMPLES / 'my_recipe.py'}:recipe"
    result = run_ranks(2, HVDTRAIN, "train", recipe, "--dataset", "digits", cwd=tmp_path, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    assert json.loads((tmp_path / "runs/my-recipe/summary.json").read_text())["val_accuracy"] > 0.85
