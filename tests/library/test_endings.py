"""However a script ends on one rank, the whole job ends, with one message."""

import importlib.util

import pytest

from tests.library.checks import launch

HOROVOD = pytest.mark.skipif(not importlib.util.find_spec("horovod"), reason="needs Horovod")
ENGINES = ["mpi", pytest.param("horovod", marks=[HOROVOD, pytest.mark.slow])]


@pytest.mark.parametrize("engine", ENGINES)
def test_an_uncaught_exception_on_one_rank_ends_the_job(tmp_path, engine):
    result = launch("ending.py", "raise", engine=engine, cwd=tmp_path)
    assert result.returncode == 1 and "took" not in result.stdout
    assert "rank 1 on" in result.stderr and "ZeroDivisionError: the script's own mistake" in result.stderr


@pytest.mark.parametrize("engine", ENGINES)
def test_a_rank_that_runs_out_of_data_is_named(tmp_path, engine):
    result = launch("ending.py", "short", engine=engine, cwd=tmp_path)
    assert result.returncode == 1
    assert "at the end of the script" in result.stderr and "hvd.shard()" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 3])
def test_a_signal_exits_75_and_another_world_size_resumes(tmp_path, ranks):
    result = launch("ending.py", "signal", cwd=tmp_path)
    assert result.returncode == 75 and "Saved step 3" in result.stdout, result.stderr
    result = launch("ending.py", "finish", ranks=ranks, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "Resuming from step 3" in result.stdout and result.stdout.count("took 6 steps") == ranks


@pytest.mark.slow
def test_the_watchdog_names_a_rank_that_hangs_in_fit(tmp_path):
    result = launch("ending.py", "hang", 8, cwd=tmp_path)
    assert result.returncode == 1 and "Late: rank 1 on" in result.stderr, result.stderr
