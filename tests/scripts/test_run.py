"""`hvdtrain run` gives an unchanged script the output, the files and the exit status of one process."""

import json
import re
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

from hvdtrain.checkpoint import Store
from testbed.hosts import missing, send, start_hosts, wait_until
from tests.launch import HVDTRAIN, run_ranks, run_to_end, the_error
from tests.launchers.runs import succeeded

HERE = Path(__file__).parent
SIDE_EFFECTS = (HERE / "side_effects.py", "--epochs", "3", "-q", "--", "a b")
needs_hosts = pytest.mark.skipif(bool(missing()), reason=str(missing()))


def printed(done):
    (result,) = re.findall(r"^RESULT (.*)", done.stdout, re.MULTILINE)
    return json.loads(result)


def outcome(done, folder):
    """What the script printed, and the files that it left, with the clock taken out of their names."""
    succeeded(done)
    names = (str(path.relative_to(folder)) for path in folder.rglob("*"))
    files = sorted(re.sub(r"at-\d+|tfevents.*|part-.*", "", name) for name in names)
    return *printed(done), files, (folder / "made/log.txt").read_text()


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    return outcome(run_ranks(1, sys.executable, *SIDE_EFFECTS, launcher=None, cwd=folder), folder)


def assert_same(ours, theirs):
    assert (ours[0], *ours[2:]) == (theirs[0], *theirs[2:])
    np.testing.assert_allclose(ours[1], theirs[1], rtol=1e-4, atol=1e-5)


@pytest.mark.extra
def test_side_effects_happen_once(alone, tmp_path):
    done = run_ranks(1, HVDTRAIN, "run", "-np", 3, *SIDE_EFFECTS, launcher=None, cwd=tmp_path)
    assert_same(outcome(done, tmp_path), alone)
    assert len(done.stdout.split("RESULT")[1].splitlines()) == 1


@pytest.mark.cluster
@needs_hosts
def test_only_the_first_host_needs_the_script_and_its_data(tmp_path):
    with start_hosts() as hosts:
        (project := hosts.disk("a") / "project").mkdir()
        for name in ("own_data.py", "own_parts.py"):
            shutil.copy(HERE / name, project)
        expected = run_ranks(1, sys.executable, project / "own_data.py", launcher=None, cwd=tmp_path)
        # This strategy gives an allreduce's numbers, but the workers need the script's optimizer for it.
        strategy = ("--strategy", "partial", "--partitions", 1, "--staleness", 0, "--no-stand-in")
        flags = ("-H", "a:1,b:2", *strategy, "--output-dir", "run")
        done = hosts.run(
            "a", "hvdtrain", "run", *flags, "own_data.py", cwd=hosts.local / "project", timeout=200
        )
        succeeded(done)
        np.testing.assert_allclose(printed(done), printed(expected), rtol=1e-4)
        assert "alone" not in done.stderr
        assert json.loads((project / "run/config.json").read_text())["hosts"] == ["a", "b", "b"]
        assert not [each for each in hosts.disk("b").rglob("*") if "project/run" not in f"{each}/run"]


@pytest.mark.extra
def test_no_function_of_the_standard_library_is_replaced(tmp_path):
    done = run_ranks(2, HVDTRAIN, "run", HERE / "standard_library.py", cwd=tmp_path)
    succeeded(done)
    checked, replaced = printed(done)
    assert checked > 2000 and replaced == []


@pytest.mark.extra
def test_no_seed_is_needed_and_a_loop_of_its_own_is_named(tmp_path):
    done = run_ranks(2, HVDTRAIN, "run", HERE / "unseeded.py", cwd=tmp_path)
    succeeded(done)
    said = done.stdout + done.stderr
    (share,) = re.findall(r"SHARE OF THE LOSS (\S+)", said)
    assert float(share) < 0.05 and (tmp_path / "calls.txt").exists()
    assert "ORDER 1 8 4 0 7 2 5 6 3" in said, "a seed of ours has changed the order that `python` gives"
    assert len(re.findall(r"unseeded.py:\d+ computes gradients eagerly.*@tf.function", said)) == 1


@pytest.mark.extra
def test_a_module_runs_as_under_python(tmp_path):
    (tmp_path / "package").mkdir()
    (tmp_path / "package/__init__.py").write_text("print('imported')\nROWS = 4")
    (tmp_path / "package/__main__.py").write_text(
        "import sys\nfrom . import ROWS\nprint(__name__, __spec__.name, sys.argv, sys.path[0], ROWS)"
        "\nprint(sys.flags.optimize, sys.warnoptions, sys._xoptions)"
    )
    words = (
        "-uO",
        "-W",
        "ignore::FutureWarning",
        "-Xutf8",
        "-m",
        "package",
        "-np",
        3,
        "--a_flag",
        "--",
        "-m",
    )
    expected = run_ranks(1, sys.executable, *words, launcher=None, cwd=tmp_path)
    done = run_ranks(1, HVDTRAIN, "run", "-np", 2, *words, launcher=None, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, expected.stdout), done.stderr


@pytest.mark.parametrize("name", ["train-it", "train.sh", "json.tool.absent", ".json", "tests.absent"])
def test_a_command_on_the_path_runs_and_what_cannot_is_named(tmp_path, name):
    for file, text in (("train-it", "#!/usr/bin/env python3\nprint(__name__)"), ("train.sh", "#!/bin/sh\n")):
        (tmp_path / file).write_text(text)
        (tmp_path / file).chmod(0o755)
    code = f"from hvdtrain.runner.target import Target; Target({name!r}, [], {'train' not in name}).run()"
    done = run_ranks(
        1, sys.executable, "-c", code, launcher=None, env={"PATH": tmp_path}, cwd=HERE.parents[1]
    )
    expected = {"train-it": "__main__", "train.sh": "not a Python script"}.get(
        name, f"there is no module {name}"
    )
    assert expected in (done.stdout or done.stderr.splitlines()[-1])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["absent.py"], "there is no script absent.py"),
        (["--restart", HERE / "beside.py"], "--restart needs an --output-dir"),
        (["--partitions", 2, HERE / "beside.py"], "--partitions needs --strategy partial"),
    ],
)
def test_bad_flags_get_one_message(flags, message):
    assert the_error(run_to_end(2, [HVDTRAIN, "run", *flags])).startswith(message)


@pytest.mark.cluster
@needs_hosts
def test_an_unseeded_script_outlives_a_host(tmp_path):
    script, store = HERE / "long_fit.py", Store(tmp_path / "run/checkpoints")
    with start_hosts(("head", "a", "b")) as hosts:
        flags = ("-H", "a,b", "--engine", "nccl", "--host-timeout", 4, "--output-dir", tmp_path / "run")
        job = hosts.start("head", "hvdtrain", "run", *flags, script, tmp_path / "struck.npy", 0.1)
        wait_until(lambda: max(store.steps(), default=0) >= 30, "three epochs", 120)
        hosts.cut("b")
        send(hosts.processes("b"), signal.SIGKILL)
        assert job.wait(200) == 0
    config = json.loads((tmp_path / "run/config.json").read_text())
    assert config["hosts"] == ["a"]
    command = (HVDTRAIN, "run", "--seed", config["seed"], script, "unbroken.npy", 0)
    succeeded(run_ranks(1, *command, cwd=tmp_path))
    np.testing.assert_allclose(
        np.load(tmp_path / "struck.npy"), np.load(tmp_path / "unbroken.npy"), atol=1e-4
    )
