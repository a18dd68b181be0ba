"""`hvdtrain run NOTEBOOK.ipynb`."""

import json
import re
import sys

import numpy as np
import pytest

from hvdtrain.errors import InputError
from hvdtrain.runner.notebook import Cell, read_cells
from tests.launch import HVDTRAIN, run_ranks, run_to_end, start_ranks, the_error
from tests.launchers.runs import config, steps, succeeded
from tests.scripts.notebooks import DATASET, MODEL, OWN_LOOP, builders, write_notebook

WAIT = "import os, time\nprint('waiting')\nwhile not os.path.exists('go'):\n    time.sleep(0.05)"
SPAWN = """
!echo pass > empty.py
%run empty.py
import multiprocessing
(child := multiprocessing.get_context("spawn").Process(target=abs, args=[1])).start()
child.join()
exit(child.exitcode)
"""


def descended(count):
    """The loss of `MODEL` from zero weights after so many steps on all its rows, by NumPy."""
    x = np.hstack([np.arange(8.0)[:, None] / 8, np.ones((8, 1))])
    y, weights = np.hstack([x[:, :1], -x[:, :1]]), np.zeros((2, 2))
    for _ in range(count):
        weights -= 0.01 * x.T @ (x @ weights - y) / 8
    return np.mean((x @ weights - y) ** 2)


@pytest.mark.extra
def test_a_notebook_trains_and_its_failing_cell_ends_it(tmp_path):
    path = write_notebook(
        tmp_path / "my notebook.ipynb",
        "import sys\nword = sys.argv[2]\n!echo {word} $$HOME from a shell\n%env COLOUR=red\n%autosave 0",
        WAIT,
        f"%%capture\nprint('hidden'){MODEL}model.set_weights([0 * each for each in model.get_weights()])",
        DATASET,
        "%%time\nmodel.fit(Batches(), epochs=2, verbose=0)\nprint('LOSS', model.evaluate(x, y, verbose=0))",
        OWN_LOOP,
        ("print('skipped')", "skip-execution"),
        ("1 / 0", "raises-exception"),
        "await __import__('asyncio').sleep(0)\n6 * 7",
        "def fail():\n    {}['absent']",
        "pass\nfail()",
        "print('too far')",
    )
    before = path.read_bytes()
    with start_ranks(
        1, HVDTRAIN, "run", "-np", 2, path.name, "-np", "hello", launcher=None, cwd=tmp_path
    ) as job:
        job.wait_until(lambda: "waiting" in job.output(), 120)
        (tmp_path / "go").touch()
        done = job.wait()
        assert job.survivors() == []
    assert done.returncode == 1 and path.read_bytes() == before
    assert len(re.findall("^hello /.* from a shell$", done.stdout, re.M)) == 1, done.stdout + done.stderr
    assert "COLOUR=red" in done.stdout and "Wall time" in done.stdout and done.stdout.endswith("\n42\n")
    assert not re.search("hidden|skipped|too far", done.stdout)
    assert float(re.search(r"LOSS (\S+)", done.stdout)[1]) == pytest.approx(descended(16), rel=1e-5)
    assert builders(tmp_path) == 2
    assert (
        "my notebook.ipynb cell 6:3 computes gradients" in done.stderr and "ZeroDivisionError" in done.stderr
    )
    lines = [each.strip() for each in done.stderr.rpartition("Traceback")[2].splitlines() if "^" not in each]
    assert lines[1:] == [
        *(f'File "{path} cell 11", line 2, in <module>', "fail()"),
        *(f'File "{path} cell 10", line 2, in fail', "{}['absent']", "KeyError: 'absent'"),
    ]


@pytest.mark.slow
def test_a_notebook_resumes_under_mpirun_and_an_edit_is_refused(tmp_path):
    stop = "if not os.path.exists('stopped'): open('stopped', 'w'); os.kill(os.getpid(), signal.SIGUSR1)"
    fit = "model.fit(x, y, 4, 30, 0, [keras.callbacks.LambdaCallback(on_epoch_end=stop)]);"
    cells = [MODEL, f"import os, signal\ndef stop(epoch, logs):\n    {stop}", fit]
    command = (HVDTRAIN, "run", "--output-dir", "run", write_notebook(tmp_path / "a.ipynb", *cells))
    assert run_ranks(2, *command, cwd=tmp_path).returncode == 75
    succeeded(done := run_ranks(2, *command, cwd=tmp_path))
    assert "Resuming from step" in done.stdout and steps(tmp_path / "run") == list(range(1, 61))
    assert config(tmp_path / "run")["recipe"] == "a.ipynb"
    write_notebook(tmp_path / "a.ipynb", cells[0].replace("seed(0)", "seed(1)"), *cells[1:])
    assert "the seed was 0, and is now 1" in the_error(run_to_end(2, command, cwd=tmp_path))


@pytest.mark.slow
def test_a_notebook_that_calls_init_runs_on_every_rank_and_an_error_on_one_ends_all(tmp_path):
    cells = ["import horovod.keras as hvd\nhvd.init()", "print('sum', int(hvd.allreduce(1, op=hvd.Sum)))"]
    path = write_notebook(tmp_path / "a.ipynb", *cells, "hvd.barrier()\n1 / hvd.rank()\nhvd.barrier()")
    done = run_to_end(2, [HVDTRAIN, "run", path], cwd=tmp_path)
    assert done.stdout.count("sum 2") == 2 and "a.ipynb cell 3" in the_error(done)


@pytest.mark.parametrize(
    ("cell", "status", "last_words"),
    [
        pytest.param("exit(3)", 3, "", marks=pytest.mark.slow),
        pytest.param(SPAWN, 0, "", marks=pytest.mark.extra, id="spawn"),
        pytest.param("if (", 1, "SyntaxError", marks=pytest.mark.slow),
        pytest.param("%absent", 1, "%absent` not found", marks=pytest.mark.slow),
        pytest.param("%%capture\n1 / 0", 1, "ZeroDivisionError", marks=pytest.mark.extra),
        pytest.param("!kill -INT $$PPID; sleep 1", -2, "KeyboardInterrupt", marks=pytest.mark.slow),
    ],
)
def test_a_cell_that_ends_the_notebook(tmp_path, cell, status, last_words):
    path = write_notebook(tmp_path / "a.ipynb", cell, "print('too far')")
    code = f"from hvdtrain.runner.notebook import Notebook; Notebook({str(path)!r}, []).run()"
    done = run_ranks(1, sys.executable, "-c", code, launcher=None, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (status, "")
    assert last_words in done.stderr.strip().rpartition("\n")[2] and bool(done.stderr) == bool(last_words)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "there is no notebook"),
        (b"", "not valid JSON"),
        (b'{"cells": [\n<<<<<<< HEAD', "not valid JSON: .* line 2"),
        (b"\x89PNG\xff", "not valid JSON"),
        (b"[]", "it has no cells"),
        (b'{"nbformat": 4, "metadata": {}, "cells": [{"cell_type": "code"}]}', "that Jupyter can read"),
        (b'{"nbformat": 9, "cells": []}', "version 9"),
        (b'{"nbformat": 4, "cells": [], "metadata": {"kernelspec": {"language": "R"}}}', "written in R,"),
        (b'{"nbformat": 4, "cells": [], "metadata": {"language_info": {"name": "julia"}}}', "in julia,"),
    ],
)
def test_what_is_wrong_with_a_notebook_is_named(tmp_path, content, message):
    if content is not None:
        (tmp_path / "a.ipynb").write_bytes(content)
    with pytest.raises(InputError, match=message) as caught:
        read_cells(str(tmp_path / "a.ipynb"))
    assert "a.ipynb" in str(caught.value)


def test_an_old_notebook_that_windows_has_saved_is_read(tmp_path):
    cell = {
        "cell_type": "code",
        "input": ["a = 1\n", "a"],
        "language": "python",
        "outputs": [],
        "metadata": {},
    }
    content = {"nbformat": 3, "nbformat_minor": 0, "metadata": {}, "worksheets": [{"cells": [cell]}]}
    (tmp_path / "a.ipynb").write_text(json.dumps(content, indent=1), "utf-8-sig", newline="\r\n")
    assert read_cells(str(tmp_path / "a.ipynb")) == [Cell(1, "a = 1\na", False)]


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ipykernel", None)
    with pytest.raises(InputError, match="notebook extra, and ipykernel is not installed"):
        read_cells(str(write_notebook(tmp_path / "a.ipynb", "1")))
