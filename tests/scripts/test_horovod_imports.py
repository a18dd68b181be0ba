"""Under `hvdtrain run`, a script's `import horovod` gives it our names, and the engine has the real one."""

import json
import random
import re
from pathlib import Path

import numpy as np
import pytest

from tests.launch import HVDTRAIN, run_ranks, run_to_end, the_error
from tests.launchers.runs import succeeded

SCRIPT = Path(__file__).parent / "stock_horovod.py"
ARGUMENTS = ["--seed", "a b", "--", "-m"]


def results(folder, *flags):
    succeeded(done := run_ranks(2, HVDTRAIN, "run", *flags, SCRIPT, *ARGUMENTS, cwd=folder))
    return [json.loads(each) for each in re.findall(r"RESULT (.*)", done.stdout)]


@pytest.mark.extra
@pytest.mark.parametrize(
    "engine", ["nccl", pytest.param("horovod", marks=[pytest.mark.horovod, pytest.mark.slow])]
)
def test_a_stock_script_trains_with_one_seed_on_all_ranks(tmp_path, engine):
    first, second = results(tmp_path, "--engine", engine, "--seed", 3)
    assert first == second and first["arguments"] == ARGUMENTS
    assert first["drawn"][:2] == list(np.random.RandomState(3).rand(2))
    assert first["weight"] == 0.75  # A step of 0.25 on the mean of the gradients -2 and -4.
    assert (first["homes"], first["has_real_one"]) == (["hvdtrain"], engine == "horovod")
    names = ("torch", "spark", "tensorflow.elastic")
    assert first["lacks"] == [f"hvdtrain does not support horovod.{name}" for name in names]


@pytest.mark.slow
def test_the_seed_for_a_run_folder_neither_reaches_the_workers_nor_undoes_the_script_s_own(tmp_path):
    first, second = results(tmp_path, "--output-dir", "run")
    assert not set(first["drawn"]) & set(second["drawn"]) and not first["has_real_one"]
    assert first["own_seed"] == second["own_seed"] == random.Random(7).random()


@pytest.mark.slow
def test_a_spawned_child_gets_our_names_too(tmp_path):
    (tmp_path / "a.py").write_text(
        "import multiprocessing, horovod.keras as hvd\n"
        "def home():\n    return hvd.init.__module__\n"
        "if __name__ == '__main__':\n"
        "    with multiprocessing.get_context('spawn').Pool(1) as pool:\n        print(pool.apply(home))"
    )
    succeeded(done := run_ranks(2, HVDTRAIN, "run", "a.py", cwd=tmp_path))
    assert done.stdout == "hvdtrain.horovod_api.start\n"


@pytest.mark.slow
def test_init_cannot_choose_some_of_the_ranks():
    done = run_to_end(2, [HVDTRAIN, "run", "-c", "import horovod.keras as hvd; hvd.init(comm=[0])"])
    assert "cannot choose some of the ranks" in the_error(done)


@pytest.mark.slow
def test_the_options_of_init_apply_on_every_rank_and_flags_that_cannot_are_named(tmp_path):
    code = """
import hvdtrain.tensorflow as hvd
from hvdtrain import job
from hvdtrain.cluster import lifecycle
hvd.init(engine="nccl", stall_timeout=77, check_replicas=False)
ours = job.current()
print(f"{ours.replica.engine.name} {lifecycle._job.watchdog._timeout} {ours.checks_replicas}")
"""
    flags = ("--seed", 1, "--compression", "fp16", "--output-dir", tmp_path)
    succeeded(done := run_ranks(2, HVDTRAIN, "run", *flags, "-c", code))
    assert done.stdout.count("nccl 77 False") == 2
    assert done.stderr.count("warning: ignoring --compression, --output-dir: ") == 1


@pytest.mark.slow
def test_an_option_of_init_that_contradicts_a_flag_is_refused():
    code = "import horovod.keras as hvd; hvd.init(engine='nccl')"
    done = run_to_end(2, [HVDTRAIN, "run", "--engine", "mpi", "-c", code])
    assert the_error(done).startswith("--engine mpi conflicts with the script's hvd.init(engine='nccl')")
