"""A script under `distribute`, in launches of its own."""

import json
import re
import sys

import pytest

from tests.launch import ROOT, run_ranks


@pytest.mark.slow
def test_killed_in_each_stage_it_ends_as_the_unbroken_one_does(tmp_path):
    def run(*arguments):
        return run_ranks(
            2, sys.executable, ROOT / "tests/checkpoint/format_2_script.py", *arguments, cwd=tmp_path
        )

    assert (result := run("unbroken")).returncode == 0, result.stderr
    assert run("broken", 0, 1).returncode and run("broken", 1, 2).returncode
    assert (result := run("broken")).returncode == 0, result.stderr
    assert re.search(r"Resuming from step (8|10) of fit 2", result.stdout)  # The last save may be cut short.
    broken, unbroken = (
        json.loads((tmp_path / n / "result.json").read_text()) for n in ("broken", "unbroken")
    )
    assert broken == unbroken and all(len(history["loss"]) < 20 for history in broken[0])
