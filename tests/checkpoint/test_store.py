import errno
import json
import os
from pathlib import Path

import numpy as np
import pytest

from hvdtrain.checkpoint import RunFolder, Store
from hvdtrain.errors import InputError


def save(store, step, score=None):
    store.write(step, [("shared", {"w": np.full(100, step), "scalar": np.int64(step)})], {"n": step}, score)


def test_the_last_few_and_the_best_are_kept(tmp_path):
    store = Store(tmp_path)
    for step, score in enumerate([0.1, 0.9, None, 0.5, 0.2, None], 1):
        save(store, step)
        store.prune(keep=2)
        store.amend(step, {"more": 1}, score)
    assert sorted(path.name[-1] for path in tmp_path.iterdir()) == ["2", "5", "6"]
    assert (store.best().step, store.last().info) == (2, {"n": 6, "more": 1})
    assert store.last().read("shared")["scalar"].shape == ()


def test_the_users_own_files_are_never_pruned(tmp_path):
    folders = [
        "step-1",
        "step-00000001",
        "step-00000002",
        "step-00000099",
        "step-7.partial",
        "step-7.deleted",
    ]
    names = [f"{folder}/saved_model.pb" for folder in folders]
    names += ["step-00000098/manifest.json", "step-3/shared.safetensors", "frozen/mine.safetensors"]
    names += ["rank-1/step-5.safetensors", "rank-best/step-00000001.safetensors", "step-00000097"]
    store = Store(tmp_path)
    save(store, 1)
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("{}")
    assert store.last().step == 1
    store.remove_failed_saves(1)
    for step in (2, 3, 4):
        save(store, step)
        assert store.last().step == step
        store.prune(keep=1)
        store.prune_frozen()
        store.prune_rank_parts("rank-*", store.steps())
    left = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file()}
    assert left == {*names, "step-00000004/manifest.json", "step-00000004/shared.safetensors"}


DAMAGE = {
    "truncated": lambda path: (path / "shared.safetensors").write_bytes(b"\0" * 9),
    "missing": lambda path: (path / "shared.safetensors").unlink(),
    "no manifest": lambda path: (path / "manifest.json").unlink(),
    "empty manifest": lambda path: (path / "manifest.json").write_text(""),
    "other JSON": lambda path: (path / "manifest.json").write_text("[1]"),
    "changed manifest": lambda path: (path / "manifest.json").write_text(
        (path / "manifest.json").read_text().replace('"n": 2', '"n": 3')
    ),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_checkpoint_gives_way_and_is_kept(tmp_path, kind, caplog):
    store = Store(tmp_path)
    save(store, 1, 0.1)
    save(store, 2, 0.2)
    DAMAGE[kind](tmp_path / "step-00000002")
    assert store.last().step == store.best().step == 1
    assert "step-00000002 is damaged" in caplog.text
    store.remove_failed_saves(1)
    save(store, 2)
    assert store.last().step == 2
    assert (tmp_path / "step-00000002.damaged").is_dir()


def test_nothing_usable_is_no_fresh_start(tmp_path):
    save(Store(tmp_path), 1)
    DAMAGE["missing"](tmp_path / "step-00000001")
    with pytest.raises(InputError, match="no checkpoint is usable"):
        Store(tmp_path).last()


def test_a_newer_format_is_refused_and_not_skipped(tmp_path):
    save(Store(tmp_path), 1)
    save(Store(tmp_path), 2)
    (tmp_path / "step-00000002/manifest.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(InputError, match="format version 99"):
        Store(tmp_path).last()


def test_moving_aside_leaves_the_users_own_files(tmp_path):
    folder = RunFolder(tmp_path / "run")
    folder.lock()
    (folder.path / "notes.txt").touch()
    for number in (1, 2):
        folder.config.write_text(str(number))
        assert folder.holds_foreign_files()
        assert (folder.move_aside() / "config.json").read_text() == str(number)
    assert (folder.path / "notes.txt").exists()


@pytest.mark.parametrize(
    "name", ["mistakes.json", "times.csv", "model-final.keras", "model-final.weights.h5", "metrics.csv"]
)
def test_a_users_file_with_the_name_of_a_result_is_foreign(tmp_path, name):
    for shared in ("checkpoints", "logs", "tensorboard"):
        (tmp_path / shared).mkdir()
    assert not RunFolder(tmp_path).holds_foreign_files()
    (tmp_path / name).write_text("mine")
    assert RunFolder(tmp_path).holds_foreign_files()


def test_a_network_file_system_s_errors_cost_nothing(tmp_path, monkeypatch):
    store, fsync, opener, stale = Store(tmp_path), os.fsync, Path.open, set()

    def fail(number):
        raise OSError(number, os.strerror(number))

    def stale_at_first(path, *args, **kwargs):
        if path.parent.name == "step-00000003" and path not in stale:
            stale.add(path)
            fail(errno.ESTALE)
        return opener(path, *args, **kwargs)

    monkeypatch.setattr(os, "fsync", lambda fd: fail(errno.EINVAL) if os.path.isdir(fd) else fsync(fd))
    for step in (1, 2, 3):
        save(store, step)
    with monkeypatch.context() as patch:
        patch.setattr(os, "rmdir", lambda *args, **kwargs: fail(errno.ENOTEMPTY))
        store.prune(keep=2)
    monkeypatch.setattr(Path, "open", stale_at_first)
    assert (store.steps(), store.last().step, len(stale)) == ([3, 2], 3, 2)
