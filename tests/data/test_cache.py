import os
import time

import pytest

from hvdtrain.data import cache
from tests.data import samples
from tests.data.samples import opened, write


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """Cache every index, and count how many are built."""
    monkeypatch.setenv("HVDTRAIN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "COSTLY_IMAGES", 0)
    monkeypatch.setattr(cache, "SETTLE_SECONDS", 0)
    built, build = [], cache.read_folder
    # The pause outlasts a tick of the file system's clock, as SETTLE_SECONDS does in real use.
    monkeypatch.setattr(cache, "read_folder", lambda f: time.sleep(0.02) or built.append(f) or build(f))
    return built


@pytest.mark.parametrize("make", [samples.as_folders, samples.as_zip, samples.as_tfrecords])
def test_an_index_is_built_once_and_kept_outside_the_data(tmp_path, builds, make):
    root = make(tmp_path / "data")
    before = set(root.rglob("*"))
    first, second = opened(root), opened(root)
    assert len(builds) == 1
    assert (first.fingerprint, first.format) == (second.fingerprint, second.format)
    assert set(root.rglob("*")) == before


def test_data_with_no_validation_set_is_cached_too(tmp_path, builds):
    root = samples.as_folders(tmp_path / "data") / "train"
    assert opened(root, val_split=0.5).fingerprint == opened(root, val_split=0.5).fingerprint
    assert len(builds) == 1


def test_added_and_removed_images_are_noticed(tmp_path, builds):
    root = samples.as_folders(tmp_path / "data")
    assert len(opened(root).train) == 12
    write(root / "train/bee/new.jpg", "x")
    assert len(opened(root).train) == 13
    (root / "val/cat/06.jpg").unlink()
    assert len(opened(root).val) == 6
    write(root / "meta_data.txt", "cat\nbee\nant\n")
    assert opened(root).classes == ("cat", "bee", "ant")


def test_an_edit_that_keeps_size_and_time_is_noticed(tmp_path, builds):
    path = samples.as_map(tmp_path / "data") / "val_map.txt"
    assert opened(path.parent).val.labels[0] == 0
    status = path.stat()
    path.write_text(path.read_text().replace("\t0", "\t1"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert opened(path.parent).val.labels[0] == 1


def test_data_that_has_just_changed_is_not_cached(tmp_path, builds, monkeypatch):
    monkeypatch.setattr(cache, "SETTLE_SECONDS", 600)
    opened(samples.as_folders(tmp_path / "data"))
    assert not (tmp_path / "cache").exists()


def test_a_damaged_cache_is_rebuilt(tmp_path, builds):
    root = samples.as_folders(tmp_path / "data")
    clean = opened(root).fingerprint
    (path,) = (tmp_path / "cache/index").iterdir()
    os.truncate(path, path.stat().st_size - 10)
    assert opened(root).fingerprint == opened(root).fingerprint == clean
    assert len(builds) == 2


def test_an_unwritable_cache_is_only_a_warning(tmp_path, builds, caplog):
    write(tmp_path / "cache", "a file in the way")
    assert len(opened(samples.as_folders(tmp_path / "data")).train) == 12
    assert "HVDTRAIN_CACHE_DIR" in caplog.text
