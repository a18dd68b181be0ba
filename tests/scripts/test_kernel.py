"""`hvdtrain kernel install`, and the kernel as Jupyter drives it."""

import json
import os
import signal
import sys
import time
import uuid
from contextlib import contextmanager, suppress

import psutil
import pytest
from jupyter_client.manager import KernelManager

from hvdtrain.cli import kernel as command
from hvdtrain.errors import InputError
from testbed.hosts import missing, start_hosts, wait_until
from tests.launch import start_ranks
from tests.launchers.runs import config, steps, succeeded
from tests.scripts.notebooks import DATASET, MODEL, OWN_LOOP, builders, write_notebook

ENDLESS = """
ready = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: epoch == 3 and print("ready"))
model.fit(x, y, epochs=10**6, verbose=0, callbacks=[ready])
"""


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, monkeypatch):
    for name in ("JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path / "jupyter"))
    monkeypatch.chdir(tmp_path)


class Kernel:
    def __init__(self):
        self._mark, self.manager = uuid.uuid4().hex, KernelManager(kernel_name="hvdtrain")
        # ipykernel changes its ways if it sees pytest's variable.
        env = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
        self.manager.start_kernel(env=env | {"HVDTRAIN_TEST_KERNEL": self._mark})
        self.client = self.manager.client()
        self.client.start_channels()

    def wait_until_ready(self):
        self.client.wait_for_ready(120)

    def run(self, code, on_ready=None):
        """Return the name of the cell's error, if any, and what it has printed."""
        texts = []

        def hear(message):
            texts.append(text := message["content"].get("text", message["content"].get("evalue", "")))
            if on_ready and "ready" in text:
                on_ready()

        reply = self.client.execute_interactive(code, timeout=120, output_hook=hear, stop_on_error=False)
        return reply["content"].get("ename"), "".join(texts)

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                found += [process] * (process.environ().get("HVDTRAIN_TEST_KERNEL") == self._mark)
        return found

    def cpu_seconds(self):
        return sum(sum(each.cpu_times()[:2]) for each in self.processes())

    def assert_gone(self):
        wait_until(lambda: not self.processes(), "the kernel's processes to end", 30)


@contextmanager
def started(*flags):
    assert command.main(["install", "-np", "2", *flags]) == 0
    kernel = Kernel()
    try:
        yield kernel
    finally:
        kernel.client.stop_channels()
        for process in kernel.processes():
            with suppress(psutil.Error):
                process.kill()
        kernel.manager.cleanup_resources()


@pytest.mark.extra
def test_cells_train_on_all_ranks_through_errors_interrupts_and_a_restart(tmp_path):
    (tmp_path / "beside.py").write_text("WORD = 'found'")
    with started("--stall-timeout", "3", "--engine", "nccl") as kernel:
        wait_until(lambda: any(each.name() == "mpirun" for each in kernel.processes()), "mpirun")
        kernel.manager.interrupt_kernel()  # It is still starting.
        kernel.wait_until_ready()
        assert kernel.run(f"{MODEL}{DATASET}import beside; print(beside.WORD)") == (None, "found\n")
        assert kernel.run("model.fit(x, np.ones((8, 3)), verbose=0)")[0] == "ValueError"
        error, text = kernel.run("import horovod.keras as hvd; hvd.init()")
        assert error == "InputError" and "a kernel's cells run only on rank 0" in text
        assert kernel.run(ENDLESS, kernel.manager.interrupt_kernel)[0] == "KeyboardInterrupt"

        before = kernel.cpu_seconds()
        time.sleep(4.5)  # Longer than a stall.
        assert kernel.cpu_seconds() - before < 2, "a spinning rank would take all 4.5 s"
        assert kernel.run("model.fit(Batches(), epochs=2, verbose=0);") == (None, "")
        assert builders(tmp_path) == 2
        assert "hvdtrain: warning: In[6]:3 computes gradients eagerly" in kernel.run(OWN_LOOP)[1]

        earlier = kernel.processes()
        kernel.manager.restart_kernel()
        kernel.wait_until_ready()
        assert not set(earlier) & set(kernel.processes())
        assert kernel.run("model")[0] == "NameError"
        kernel.manager.shutdown_kernel()
        kernel.assert_gone()


@pytest.mark.slow
def test_an_interrupted_fit_is_saved_and_goes_on_when_its_cell_runs_again(tmp_path):
    slowly = "on_epoch_end=lambda epoch, logs: (epoch == 3 and print('ready'), time.sleep(0.1))"
    fit = f"import time; model.fit(x, y, 4, 40, 0, [keras.callbacks.LambdaCallback({slowly})]);"
    with started("--output-dir", "run") as kernel:
        kernel.wait_until_ready()
        kernel.run(MODEL)
        error, text = kernel.run(fit, kernel.manager.interrupt_kernel)
        assert error and "Interrupted. Saved step" in text
        error, text = kernel.run(fit)
        assert not error and "Resuming from step" in text, text
        assert steps(tmp_path / "run") == list(range(1, 81)) and len(config(tmp_path / "run")["hosts"]) == 2


@pytest.mark.slow
def test_an_error_within_a_step_leaves_rank_0_working(tmp_path):
    with started() as kernel:
        kernel.wait_until_ready()
        kernel.run(MODEL.replace('"mse"', '"sparse_categorical_crossentropy"'))
        error, text = kernel.run("model.fit(x, np.array([0] * 7 + [5]), verbose=0, shuffle=False)")
        assert error == "InvalidArgumentError" and "only when the kernel restarts" in text
        assert kernel.run("model.fit(x, np.zeros(8), verbose=0);")[0] is None
        kernel.manager.shutdown_kernel()
        kernel.assert_gone()


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["killed early", "killed", "shut down when busy", "a worker dies"])
def test_no_ending_leaves_a_process_or_starts_another_kernel(ending):
    with started() as kernel:
        if ending == "killed early":
            wait_until(lambda: any(each.name() == "mpirun" for each in kernel.processes()), "mpirun")
        else:
            kernel.wait_until_ready()
        if ending.startswith("killed"):
            kernel.manager.shutdown_kernel(now=True)
        elif ending == "a worker dies":
            ranks = {
                x.environ().get("OMPI_COMM_WORLD_RANK", x.environ().get("PMI_RANK")): x
                for x in kernel.processes()
            }
            ranks["1"].kill()
            assert kernel.manager.provisioner.process.wait(60) == 1
        else:
            kernel.client.execute("import signal, time; signal.signal(2, signal.SIG_IGN); time.sleep(1000)")
            time.sleep(1)
            kernel.manager.shutdown_kernel()
        kernel.assert_gone()


@pytest.mark.slow
def test_the_kernel_ends_when_jupyter_does(tmp_path):
    command.main(["install", "-np", "2"])
    path = write_notebook(tmp_path / "a.ipynb", "import time; open('begun', 'w'); time.sleep(1000)")
    with start_ranks(1, "jupyter-execute", "--kernel_name=hvdtrain", path, launcher=None) as job:
        job.wait_until((tmp_path / "begun").exists, 120)
        job.process.send_signal(signal.SIGKILL)
        assert job.survivors() == []


@pytest.mark.slow
@pytest.mark.skipif(bool(missing()), reason=str(missing()))
def test_jupyter_s_host_runs_the_cells_wherever_it_is_listed(tmp_path):
    path = write_notebook(tmp_path / "a.ipynb", MODEL, "model.fit(x, y, 4, verbose=0)")
    with start_hosts() as hosts:
        flags = ("-H", "a:1,b:1", "--output-dir", tmp_path / "run")
        succeeded(hosts.run("b", "hvdtrain", "kernel", "install", *flags))
        succeeded(hosts.run("b", "jupyter-execute", "--kernel_name=hvdtrain", path, timeout=200))
    assert config(tmp_path / "run")["hosts"] == ["b", "a"]


def test_the_entry_holds_the_flags_of_run_and_none_of_its_own(tmp_path):
    (tmp_path / "hosts").write_text("b:2\nlocalhost:1\n")
    own = ["--name", "lab", "--prefix", str(tmp_path)]
    assert command.main(["install", "--hostfile", "hosts", *own, "--compression", "fp16", "-u"]) == 0
    entry = json.loads((tmp_path / "share/jupyter/kernels/lab/kernel.json").read_text())
    assert entry["display_name"] == "Python (lab, 3 ranks)"
    assert entry["argv"] == [
        *(
            sys.executable,
            "-P",
            "-m",
            "hvdtrain",
            "run",
            "--hostfile",
            "hosts",
            "--compression",
            "fp16",
            "-u",
        ),
        *("--hostfile", str(tmp_path / "hosts"), "--kernel", "{connection_file}"),
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "the one action is install"),
        ("install", "give the number of ranks"),
        ("install -np 2 --restart", "--restart needs an --output-dir"),
        ("install -np 2 train.py", "unknown argument train.py"),
        ("install -np 2 --name ..", "--name takes letters"),
        ("install -H some-host:2", "-H must list it, as localhost"),
        ("install -np 2 --prefix /dev/null", "cannot install the kernel"),
    ],
)
def test_bad_flags_install_nothing(tmp_path, line, message):
    with pytest.raises(InputError, match=message):
        command.main(line.split())
    assert not list(tmp_path.rglob("kernel.json"))
