"""The checks in ranks/, on both engines."""

import functools
import importlib.util

import pytest

from tests.library.checks import assert_passed, launch, names

HOROVOD = pytest.mark.skipif(not importlib.util.find_spec("horovod"), reason="needs Horovod")
SLOW = pytest.mark.slow
# The default suite runs these on Horovod, and the full one runs all.
ON_HOROVOD = ("sgd_adam_and_adamw_match_one_process", "an_overflow_on_one_rank_skips_the_step_on_all")
LAUNCHES = [
    ("collectives.py", 2, "mpi", (), []),
    ("fitting.py", 2, "mpi", (), []),
    ("resuming.py", 2, "mpi", (), []),
    ("fitting.py", 2, "horovod", ON_HOROVOD, [HOROVOD]),
    ("collectives.py", 3, "horovod", (), [HOROVOD, SLOW]),
    ("fitting.py", 3, "horovod", (), [HOROVOD, SLOW]),
    ("resuming.py", 2, "horovod", (), [HOROVOD, SLOW]),
    ("collectives.py", 3, "mpi", (), [SLOW]),
    ("fitting.py", 3, "mpi", (), [SLOW]),
]


@pytest.fixture(scope="module")
def result_of(tmp_path_factory):
    @functools.cache
    def result(script, ranks, engine, chosen):
        folder = tmp_path_factory.mktemp("job")
        if engine == "mpi":
            (folder / "horovod.py").write_text("raise ImportError('the mpi engine must not need Horovod')\n")
        return launch(script, *chosen, ranks=ranks, engine=engine, cwd=folder)

    return result


@pytest.mark.parametrize(
    ("job", "check"),
    [
        pytest.param((script, ranks, engine, chosen), check, marks=marks, id=f"{engine}-{ranks}-{check}")
        for script, ranks, engine, chosen, marks in LAUNCHES
        for check in [*(chosen or names(script)), f"{script}_ends_cleanly"]
    ],
)
def test_check(result_of, job, check):
    result = result_of(*job)
    if check.endswith("_ends_cleanly"):
        assert result.returncode == 0, result.stdout + result.stderr
    else:
        assert_passed(result, check)
