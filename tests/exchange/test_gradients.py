import importlib.util
import sys

import pytest

from tests.launch import ROOT, run_ranks

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("engine", "ranks", "wires"),
    [
        ("mpi", 2, ()),
        ("horovod", 2, ()),
        ("mpi", 1, ("q1",)),
        pytest.param("mpi", 3, ("none", "q1", "fp16"), marks=slow),
        pytest.param("horovod", 3, ("none", "q1", "fp16"), marks=slow),
    ],
)
def test_sums_state_collectives_and_overlap(engine, ranks, wires):
    if engine == "horovod" and not importlib.util.find_spec("horovod"):
        pytest.skip("needs Horovod")
    script = [sys.executable, "-m", "tests.exchange.ranks_tensorflow", engine, *wires]
    threads = {"TF_NUM_INTEROP_THREADS": 1, "TF_NUM_INTRAOP_THREADS": 1}
    result = run_ranks(ranks, *script, env=threads, cwd=ROOT, timeout=400)
    assert result.returncode == 0 and result.stdout.count(f"checked {engine}") == ranks, result.stderr
