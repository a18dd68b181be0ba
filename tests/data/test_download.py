"""Every test here reaches only a server of its own, on the loopback address."""

import hashlib
import http.server
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from hvdtrain.cli.data import main
from hvdtrain.data import download
from hvdtrain.errors import InputError
from tests.data import samples
from tests.launch import HVDTRAIN, run_ranks


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    folder = samples.as_cifar_binary(tmp_path / "source") / "cifar-10-batches-bin"
    archive = samples.packed(folder, tmp_path / "served.tar.gz").read_bytes()
    state = SimpleNamespace(
        body=archive, length=len(archive), status=200, requests=0, cache=tmp_path / "cache"
    )

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests += 1
            time.sleep(0.1)
            self.send_response(state.status)
            self.send_header("Content-Length", str(state.length))
            self.end_headers()
            self.wfile.write(state.body)

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("HVDTRAIN_CIFAR10_URL", f"http://127.0.0.1:{server.server_port}/cifar.tar.gz")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("HVDTRAIN_CACHE_DIR", str(state.cache))
        monkeypatch.setattr(download, "MD5", hashlib.md5(archive).hexdigest())
        yield state
        server.shutdown()


@pytest.fixture
def dead_port(mirror, monkeypatch):
    """Point the mirror at a port that we hold, and that refuses connections."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HVDTRAIN_CIFAR10_URL", f"http://127.0.0.1:{held.getsockname()[1]}/x")
        yield held


def test_ranks_of_one_host_download_once(mirror):
    script = f"""
from hvdtrain import cluster
from hvdtrain.data import download, open_dataset
download.MD5 = {download.MD5!r}
cluster.run(lambda world: print("images", len(open_dataset(world, data_dir=None, dataset=None).train)) or 0)
"""
    result = run_ranks(3, sys.executable, "-c", script)
    assert (result.stdout.count("20"), mirror.requests) == (3, 1), result.stderr
    assert "100%" in result.stderr


def test_jobs_that_start_together_download_once(mirror):
    with ThreadPoolExecutor(4) as pool:
        paths = set(pool.map(lambda _: download.fetch_cifar10(bar=False), range(4)))
    assert (len(paths), mirror.requests) == (1, 1)


def test_fetch_prepares_a_folder_to_train_from(mirror, tmp_path, capsys):
    assert main(["fetch", "cifar10", str(tmp_path / "shared data")]) == 0
    assert f"--data-dir '{tmp_path}/shared data'" in capsys.readouterr().out
    assert len(samples.opened(tmp_path / "shared data").val) == 4


def test_a_damaged_copy_is_replaced(mirror):
    samples.write(mirror.cache / "cifar10" / download.ARCHIVE, mirror.body[:99])
    assert download.fetch_cifar10().read_bytes() == mirror.body


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"body": b"<html>log in</html>", "length": 19}, "wrong checksum"),
        ({"body": b"cut short"}, "connection broke"),
        ({"status": 404}, "HTTP 404"),
    ],
)
def test_a_failed_download_leaves_nothing_behind(mirror, fault, reason):
    vars(mirror).update(fault)
    with pytest.raises(InputError, match=reason):
        download.fetch_cifar10()
    assert not list(mirror.cache.glob("cifar10/[!.]*"))


def test_offline_it_says_once_how_to_supply_the_data(dead_port, tmp_path):
    result = run_ranks(2, HVDTRAIN, "resnet", cwd=tmp_path)
    assert result.returncode == 2
    assert result.stderr.count("hvdtrain data fetch cifar10") == 1 and "Traceback" not in result.stderr


def test_a_server_that_never_answers_is_given_up(dead_port, monkeypatch):
    dead_port.listen()
    monkeypatch.setattr(download, "TIMEOUT", 0.2)
    with pytest.raises(InputError, match="no answer"):
        download.fetch_cifar10()


def test_a_fetched_copy_needs_no_network(mirror, dead_port):
    samples.write(mirror.cache / "cifar10" / download.ARCHIVE, mirror.body)
    assert len(samples.opened("", data_dir=None).train) == 20
