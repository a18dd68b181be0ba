import subprocess
import sys
from pathlib import Path

import pytest

from hvdtrain.errors import InputError
from hvdtrain.recipes import RECIPES, load_recipe

EXAMPLE = Path(__file__).parents[2] / "examples" / "my_recipe.py"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return tmp_path


def test_recipes_load_without_tensorflow_or_mpi():
    code = f"""
import sys
from hvdtrain.recipes import RECIPES, load_recipe
assert [load_recipe(name).name for name in RECIPES] == list(RECIPES)
load_recipe({f"{EXAMPLE}:recipe"!r})
assert not {{"tensorflow", "keras", "mpi4py"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
    assert list(RECIPES) == ["resnet", "resnet50", "inception", "alexnet", "cifar-cnn"]


def test_a_module_in_the_current_folder(folder):
    (folder / "mine_here.py").write_text(EXAMPLE.read_text())
    assert load_recipe("mine_here:recipe").name == "my-recipe"


def test_a_file_that_imports_its_neighbour(folder):
    (folder / "my recipes").mkdir()
    (folder / "my recipes" / "mine_beside.py").write_text(EXAMPLE.read_text())
    (folder / "my recipes" / "net-1.py").write_text("from mine_beside import recipe as net\n")
    assert load_recipe("my recipes/net-1.py:net").name == "my-recipe"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnet18", "unknown recipe 'resnet18': give one of resnet, "),
        ("mine.py", "path/file.py:attribute"),
        ("absent.inner:recipe", "no module 'absent.inner'"),
        ("absent.py:recipe", "no such recipe file: absent.py"),
        (f"{EXAMPLE}:net", "does not exist; its recipes are: recipe"),
        (f"{EXAMPLE}:build", "is not an hvdtrain.Recipe"),
        ("needy:recipe", r"needy.py, line 2\): ModuleNotFoundError: No module named 'absent'"),
        ("typo.py:recipe", r"SyntaxError.*typo.py, line 1"),
    ],
)
def test_mistakes_name_the_cause(folder, name, message):
    (folder / "needy.py").write_text("import os\nimport absent\n")
    (folder / "typo.py").write_text("def (\n")
    with pytest.raises(InputError, match=message):
        load_recipe(name)
