"""A script's input, its signals and its end are as under `python`, and none of them starts it again."""

import json
import signal
import subprocess
import sys
import textwrap

import pytest

from tests.launch import HVDTRAIN, launch_environment, run_to_end, start_ranks
from tests.launchers.runs import succeeded

pytestmark = pytest.mark.extra
MODEL = """
import keras, numpy as np
model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(2)])
model.compile("sgd", "sparse_categorical_crossentropy")
x, y = np.ones((8, 1)), np.zeros(8)
"""


def write(folder, code, *flags, with_model=False):
    text = "open('launches', 'a').write('x')\n" + MODEL * with_model + textwrap.dedent(code)
    (folder / "script.py").write_text(text)
    return [HVDTRAIN, "run", "-np", 2, *flags, "script.py"]


def ended(folder, code, *flags, **options):
    done = run_to_end(1, write(folder, code, *flags, **options), launcher=None, cwd=folder)
    assert done.survivors == [] and (folder / "launches").read_text() == "x", done.stderr
    return done


@pytest.mark.parametrize(("ending", "status"), [("sys.exit(7)", 7), ("os._exit(0)", 0)])
def test_the_exit_status_is_the_script_s(tmp_path, ending, status):
    done = ended(tmp_path, f"import os, sys; print('once', flush=True); {ending}")
    assert (done.returncode, done.stdout, done.stderr) == (status, "once\n", "")


def test_the_script_s_traceback_comes_last_with_none_of_our_frames(tmp_path):
    code = """
    def fail(epoch, logs):
        {}["absent"]

    model.fit(x, y, verbose=0, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=fail)])
    """
    done = ended(tmp_path, code, with_model=True)
    announced, first, second, *rest, last = done.stderr.replace(sys.prefix, "").splitlines()
    assert done.returncode == 1 and "hvdtrain" not in "".join([second, *rest]), done.stderr
    assert announced.startswith("hvdtrain: 2 ranks on 1 host") and "gradients travel as fp32" in announced
    assert first == "Traceback (most recent call last):" and "script.py" in second
    assert last == "KeyError: 'absent'"


def test_an_error_in_a_worker_s_rows_reaches_the_script_which_can_go_on(tmp_path):
    code = """
    import tensorflow as tf
    try:
        model.fit(x, np.array([0] * 7 + [5]), verbose=0, shuffle=False)
    except tf.errors.InvalidArgumentError as error:
        print("caught", "label value of 5" in str(error))
    print(len(model.fit(x, y, epochs=2, verbose=0).epoch))
    """
    done = ended(tmp_path, code, "--output-dir", "run", "-q", "4", with_model=True)
    assert (done.returncode, done.stdout) == (0, "caught True\n2\n"), done.stderr
    assert "rank 0 works alone" in done.stderr
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert (summary["status"], summary["fits"][-1]["steps"]) == ("complete", 2)


def test_standard_input_reaches_the_script_and_its_debugger(tmp_path):
    command = map(
        str, write(tmp_path, "number = int(input())\nbreakpoint()\nprint('sum', number + int(input()))")
    )
    given = {"input": "3\nnumber = 30\ncontinue\n4\n", "env": launch_environment(), "cwd": tmp_path}
    done = subprocess.run(list(command), capture_output=True, text=True, timeout=120, **given)
    succeeded(done)
    assert "(Pdb)" in done.stdout and done.stdout.endswith("sum 34\n")


def test_ctrl_c_reaches_the_script_which_still_has_its_workers(tmp_path):
    code = """
    ready = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: epoch == 3 and print("ready"))
    try:
        model.fit(x, y, epochs=10**6, verbose=0, callbacks=[ready])
    except KeyboardInterrupt:
        model.evaluate(x, y, verbose=0)
        model.save("interrupted.keras")
    """
    with start_ranks(1, *write(tmp_path, code, with_model=True), launcher=None, cwd=tmp_path) as job:
        job.wait_until(lambda: "ready" in job.output())
        job.process.send_signal(signal.SIGINT)
        done = job.wait()
    assert done.returncode == 0 and (tmp_path / "interrupted.keras").exists()
    _, verdict = done.stderr.splitlines()
    assert "% tracing" in verdict and "The run gained nothing from its 2 ranks" in verdict


def test_a_script_that_calls_init_runs_on_every_rank_and_its_spawned_children_are_no_ranks(tmp_path):
    code = """
    import multiprocessing, hvdtrain.tensorflow as hvd
    if not hvd.is_initialized():
        hvd.init()

    def size():
        return hvd.size()

    if __name__ == "__main__":
        print("sum", int(hvd.allreduce(hvd.rank() + 1, op=hvd.Sum)))
        if hvd.rank() == 0:
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print("child", pool.apply(size))
    """
    done = run_to_end(1, write(tmp_path, code), launcher=None, cwd=tmp_path)
    succeeded(done)
    assert sorted(done.stdout.splitlines()) == ["child 1", "sum 3", "sum 3"]


@pytest.mark.slow
def test_a_script_with_nowhere_to_save_trains_on_after_slurms_warning(tmp_path):
    code = """
    import os, signal
    warn = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: os.kill(os.getppid(), signal.SIGUSR1))
    model.fit(x, y, verbose=0, callbacks=[warn])
    import time; time.sleep(2)
    print("epochs", len(model.fit(x, y, epochs=3, validation_data=(x, y), verbose=0).epoch))
    """
    write(tmp_path, code, with_model=True)
    done = run_to_end(2, [HVDTRAIN, "run", "script.py"], cwd=tmp_path, env={"SLURM_JOB_ID": 7})
    assert "epochs 3" in succeeded(done)
