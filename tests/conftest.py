"""The tests' environment, and the hooks that send a test to the ranks of `tests/ranks.py`."""

import contextlib
import importlib.util
import inspect
import signal

import numpy as np
import psutil
import pytest
from PIL import Image

from tests.commands import Trainer
from tests.launch import launch_environment
from tests.ranks import Ranks, end_launches

_MOST_MEMORY = 7 << 30


@pytest.fixture(scope="session", autouse=True)
def _test_environment(tmp_path_factory):
    """Every test, and every process it starts, is ready to launch and has a cache of its own."""
    cache = tmp_path_factory.mktemp("cache")
    settings = launch_environment(
        {
            "XDG_CACHE_HOME": cache,
            "HVDTRAIN_CACHE_DIR": cache / "hvdtrain",
            # A scheme that nothing can fetch, so that no test downloads by accident.
            "HVDTRAIN_CIFAR10_URL": "unset:",
        }
    )
    with pytest.MonkeyPatch.context() as patch:
        for name, value in settings.items():
            patch.setenv(name, value)
        yield
        end_launches()


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """Class folders of 203 training images, one of them corrupt, and 41 validation images."""
    from sklearn.datasets import load_digits

    root, digits = tmp_path_factory.mktemp("images"), load_digits()
    for index in range(244):
        folder = root / ("train" if index < 203 else "val") / f"digit {digits.target[index]}"
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(digits.images[index] * 15)).save(folder / f"{index}.png")
    (root / "train/digit 7/7.png").write_bytes(b"\x89PNG no more")
    return root


@pytest.fixture(scope="session")
def train(images, tmp_path_factory):
    return Trainer(tmp_path_factory.mktemp("runs"), images)


def _ranks_of(item):
    world = item.callspec.params.get("world") if hasattr(item, "callspec") else None
    return world if isinstance(world, Ranks) else Ranks(0)


def _on_horovod(item):
    return item is not None and item.get_closest_marker("horovod") is not None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        engine = _ranks_of(item).engine
        if engine == "horovod":
            item.add_marker("horovod")
        if _on_horovod(item) and not importlib.util.find_spec("horovod"):
            item.add_marker(pytest.mark.skip(reason="needs Horovod"))
        # One process takes all tests that share the ranks with TensorFlow, and so starts them once.
        shares = engine or "train" in item.fixturenames
        item.add_marker(pytest.mark.xdist_group("tensorflow" if shares else item.path.stem))
    # Horovod's thread polls even when idle, so its ranks run last and are then ended.
    items.sort(key=_on_horovod)


def pytest_runtest_teardown(item, nextitem):
    # A command that a test has run in this process keeps USR1 from its children, such as later tests' jobs.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR1])
    if _ranks_of(item).with_workers and not _ranks_of(nextitem).with_workers:
        end_launches(only_with_workers=True)
    if _on_horovod(item) and not _on_horovod(nextitem):
        end_launches("horovod")
    # In the full run, the ranks that stay up would fill over 20 GB.
    if (_on_horovod(nextitem) and not _on_horovod(item)) or _memory_of_children() > _MOST_MEMORY:
        end_launches()


def _memory_of_children():
    """In bytes, without the libraries that they share."""
    total = 0
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            memory = child.memory_info()
            total += memory.rss - memory.shared
    return total


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    ranks, test = _ranks_of(pyfuncitem), pyfuncitem.obj
    if not ranks.size:
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in list(inspect.signature(test).parameters)[1:]}
    folders = pyfuncitem.funcargs["tmp_path_factory"]
    ranks.call(test, cwd=folders.mktemp("ranks"), **arguments)
    return True
