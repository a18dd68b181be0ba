"""A run folder in a bucket, which is an in-memory file system with the faults of S3 and GCS."""

import logging
import os
import subprocess
import sys
import tempfile

import numpy as np
import pytest

from hvdtrain.checkpoint import Store, cloud
from hvdtrain.checkpoint.temporary import TemporaryFolder
from hvdtrain.errors import HvdtrainError

URL = "s3://bucket/run"


class Bucket:
    def __init__(self):
        self.objects, self.downloaded = {}, []
        #: How many more requests fail, and the prefix under which objects may be written.
        self.outage, self.writable = 0, ""

    def _request(self):
        if self.outage:
            self.outage -= 1
            raise ConnectionError("no route")

    def find(self, root, detail):
        self._request()
        return {key: {"size": len(data)} for key, data in self.objects.items() if key.startswith(f"{root}/")}

    def exists(self, path):
        return bool(self.find(path, detail=True))

    def cat_file(self, path):
        self._request()
        if path not in self.objects:
            raise FileNotFoundError(path)
        return self.objects[path]

    def pipe_file(self, path, data):
        self._request()
        if not path.startswith(self.writable):
            raise PermissionError(path)
        self.objects[path] = data

    def get_file(self, path, local):
        self.downloaded.append(path)
        with open(local, "wb") as file:
            file.write(self.cat_file(path))

    def put_file(self, local, path):
        with open(local, "rb") as file:
            self.pipe_file(path, file.read())

    def rm_file(self, path):
        self.cat_file(path)  # GCS refuses to delete an object that is not there.
        del self.objects[path]

    def steps(self):
        return sorted(int(key[-22:-14]) for key in self.objects if key.endswith("/manifest.json"))


@pytest.fixture
def bucket(monkeypatch, tmp_path):
    bucket = Bucket()
    fsspec = pytest.importorskip("fsspec")
    monkeypatch.setattr(fsspec, "url_to_fs", lambda url, **_: (bucket, url.partition("://")[2]))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(cloud, "BEAT_SECONDS", 0.1)
    monkeypatch.setattr(cloud, "RETRY_SECONDS", 0)
    monkeypatch.setattr(cloud, "log", logging.getLogger("test"))
    return bucket


@pytest.fixture
def start(bucket):
    started = []

    def start(url=URL):
        started.append(mirror := cloud.Mirror(url))
        mirror.open()
        mirror.claim()
        return mirror

    yield start
    for mirror in started:
        mirror.close()


def save(mirror, step):
    store = Store(mirror.path / "checkpoints")
    store.write(step, [("shared", {"w": np.full(3, step)})], {}, None)
    store.prune(keep=2)
    mirror.upload()


def test_a_second_job_is_refused_and_the_first_goes_on(bucket, start):
    first = start()
    with pytest.raises(BlockingIOError):
        start()
    save(first, 1)
    first.close()  # Its heartbeat has stopped, as it does while its host is cut off.
    cloud.Mirror(URL).open()  # This job is refused for its settings, before it claims the run.
    save(first, 2)
    assert bucket.steps() == [1, 2]
    save(start(), 3)
    with pytest.raises(HvdtrainError, match="a later job has taken over"):
        save(first, 4)
    assert bucket.steps() == [2, 3]


def test_a_job_never_goes_on_from_a_copy_that_is_out_of_date(bucket, start):
    (first := start()).close()
    (script := cloud.Mirror(URL)).download_records()
    save(first, 1)
    script.open()
    assert Store(script.path / "checkpoints").steps() == [1]
    save(first, 2)
    with pytest.raises(BlockingIOError):
        script.claim()


def test_a_relaunch_takes_over_at_once(start, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    first = start()
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    start()
    with pytest.raises(HvdtrainError, match="a later job has taken over"):
        save(first, 1)


def test_an_outage_ends_no_run(bucket, start, caplog, monkeypatch):
    save(mirror := start(), 1)
    bucket.outage = 10**9
    for step in (2, 3):
        save(mirror, step)
    assert bucket.steps() == [1] and caplog.text.count("will be tried again") == 1
    bucket.outage = 5
    mirror.flush()
    assert bucket.steps() == [2, 3]

    bucket.outage = 10**9
    monkeypatch.setattr(cloud, "OUTAGE_SECONDS", 0)
    save(mirror, 4)
    with pytest.raises(HvdtrainError, match=f"The run is kept in {mirror.path}"):
        mirror.flush()
    mirror._temporary._held.close()  # as when its process has ended
    TemporaryFolder()
    assert Store(mirror.path / "checkpoints").last().step == 4


@pytest.mark.parametrize("is_killed", [False, True])
@pytest.mark.parametrize("has_caught_up", [False, True])
def test_a_copy_outlives_its_job_only_if_the_bucket_is_behind(bucket, is_killed, has_caught_up):
    (mirror := cloud.Mirror(URL)).open()
    bucket.outage = 1
    save(mirror, 1)
    if has_caught_up:
        mirror.upload()
    mirror._temporary._held.close()
    if is_killed:
        TemporaryFolder()
    else:
        del mirror._temporary  # This runs what would run at exit.
    assert Store(mirror.path / "checkpoints").steps() == ([] if has_caught_up else [1])


def test_markers_other_files_and_deleted_objects_do_no_harm(bucket, start):
    others = {"checkpoints/": b"", "logs": b"", "checkpoints/step-00000009/saved_model.pb": b"mine"}
    bucket.objects |= (others := {f"bucket/run/{name}": data for name, data in others.items()})
    save(mirror := start(), 1)
    del bucket.objects["bucket/run/checkpoints/step-00000001/shared.safetensors"]
    for step in (2, 3):
        save(mirror, step)
    assert bucket.steps() == [2, 3] and others.items() <= bucket.objects.items()
    bucket.objects.clear()
    save(mirror, 4)
    assert bucket.steps() == [3, 4]


def test_a_reader_downloads_only_the_checkpoint_that_it_uses(bucket, start):
    mirror = start()
    for step in (1, 2):
        save(mirror, step)
    (reader := cloud.Mirror(URL)).download_records()
    assert not any(key.endswith(".safetensors") for key in bucket.downloaded)
    assert Store(reader.path / "checkpoints", fetch=reader.fetch).last().read("shared")["w"][0] == 2
    assert sum(key.endswith(".safetensors") for key in bucket.downloaded) == 1


@pytest.mark.parametrize(
    ("url", "writable", "expected"),
    [(URL, "", f"{URL}.old-1"), (URL, "bucket/run/", f"{URL}/run.old-1"), (URL[:-4], "", f"{URL}.old-1")],
)
def test_a_restart_keeps_the_old_run_where_it_may_write(bucket, start, tmp_path, url, writable, expected):
    bucket.writable = writable
    (old := tmp_path / "old").mkdir()
    (old / "config.json").write_text("{}")
    assert start(url).keep_aside(old) == expected
    assert bucket.objects[f"{expected.removeprefix('s3://')}/config.json"] == b"{}"


def test_the_next_job_deletes_the_copy_of_one_that_was_killed(bucket, tmp_path):
    killed = "from hvdtrain.checkpoint.temporary import *; held = TemporaryFolder(); os._exit(0)"
    running = TemporaryFolder()
    subprocess.run(
        [sys.executable, "-c", killed], env=os.environ | {"TMPDIR": str(tmp_path)}, check=True, timeout=60
    )
    assert len(list(tmp_path.iterdir())) == 2
    following = TemporaryFolder()
    assert set(tmp_path.iterdir()) == {running.path, following.path}
