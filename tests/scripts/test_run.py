"""`hvdtrain run` gives an unchanged script the output, the files and the exit status of one process."""

import json
import re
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


def outcome(done, folder):
    """What the script printed, and the files that it left, with the clock taken out of their names."""
    succeeded(done)
    (printed,) = re.findall(r"^RESULT (.*)", done.stdout, re.MULTILINE)
    names = (str(path.relative_to(folder)) for path in folder.rglob("*"))
    files = sorted(re.sub(r"at-\d+|tfevents.*", "", name) for name in names)
    return *json.loads(printed), files, (folder / "made/log.txt").read_text()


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
@pytest.mark.parametrize("shared", [True, False])
def test_two_hosts_each_see_one_process_s_files(alone, tmp_path, shared):
    with start_hosts() as hosts:
        command = ("hvdtrain", "run", "-H", "a:1,b:1", *SIDE_EFFECTS)
        done = hosts.run("a", *command, cwd=tmp_path if shared else hosts.local, timeout=200)
        assert_same(outcome(done, tmp_path if shared else hosts.disk("a")), alone)
        if not shared:
            assert (hosts.disk("b") / "made/log.txt").read_text() == alone[3]
            assert (hosts.disk("b") / "made/model.keras").exists()


@pytest.mark.extra
def test_no_seed_is_needed_and_a_loop_of_its_own_is_named(tmp_path):
    done = run_ranks(2, HVDTRAIN, "run", HERE / "unseeded.py", cwd=tmp_path)
    succeeded(done)
    said = done.stdout + done.stderr
    (share,) = re.findall(r"SHARE OF THE LOSS (\S+)", said)
    assert float(share) < 0.05 and (tmp_path / "calls.txt").exists()
    assert said.count("Rank 0's count") == 1
    assert len(re.findall(r"unseeded.py:\d+ updates weights outside fit", said)) == 1


@pytest.mark.extra
@pytest.mark.parametrize(
    ("code", "status", "shown"),
    [
        ("import sys; print('once'); sys.exit(7)", 7, "once"),
        (
            "import os\nif os.environ['OMPI_COMM_WORLD_RANK'] == '1':\n    {}['absent']",
            1,
            "KeyError: 'absent'",
        ),
    ],
    ids=["exit", "error-on-one-rank"],
)
def test_the_ending_is_the_script_s_own_and_is_not_launched_again(tmp_path, code, status, shown):
    (tmp_path / "ends.py").write_text(f"open('launches', 'a').write('x')\n{code}\n")
    done = run_to_end(1, [HVDTRAIN, "run", "-np", 2, "ends.py"], launcher=None, cwd=tmp_path)
    assert (done.returncode, done.survivors) == (status, []), done.stderr
    assert (done.stdout + done.stderr).count(shown) == 1
    assert (tmp_path / "launches").read_text() == "x"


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
        flags = ("-H", "a,b", "--host-timeout", 4, "--output-dir", tmp_path / "run")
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
