import errno
import fcntl
import json
import shutil
import threading

import pytest

from hvdtrain.checkpoint import RunFolder, Store, heartbeat, lease, store
from hvdtrain.errors import HvdtrainError, InputError
from hvdtrain.locks import lock
from tests.checkpoint.test_store import save


@pytest.fixture
def claim(tmp_path, monkeypatch):
    folders = []

    def claim(launch, supervisor="ours"):
        given = {"supervisor": supervisor, "launch": launch, "folders": {}, "saved": []}
        monkeypatch.setenv("HVDTRAIN_LAUNCH", json.dumps(given))
        folders.append(folder := RunFolder(tmp_path / "run"))
        folder.lock()
        return Store(folder.checkpoints, folder.scratch)

    yield claim
    for folder in folders:
        folder.close()


def test_a_later_launch_takes_over_and_the_earlier_can_change_nothing(claim):
    old = claim(1)
    save(old, 1)
    new = claim(2)
    save(new, 2)
    for change in (
        lambda: save(old, 3),
        lambda: old.prune(0),
        lambda: old.amend(2, {}, 1.0),
        lambda: old.remove_failed_saves(1),
    ):
        with pytest.raises(HvdtrainError, match="a later job has taken over"):
            change()
    assert new.steps() == [2, 1] and new.last().score is None
    for launch, supervisor in ((1, "ours"), (3, "theirs")):
        with pytest.raises(InputError, match="another job is using"):
            claim(launch, supervisor)
    save(new, 3)


def test_a_save_that_was_under_way_at_the_takeover_never_lands(claim, monkeypatch):
    old, write_manifest = claim(1), store._write_manifest

    def be_overtaken(path, checkpoint):
        write_manifest(path, checkpoint)
        claim(2)

    monkeypatch.setattr(store, "_write_manifest", be_overtaken)
    with pytest.raises(HvdtrainError):
        save(old, 1)
    assert old.steps() == []


def test_a_deleted_folder_is_made_again_and_locked(claim, tmp_path, caplog):
    own = claim(1)
    shutil.rmtree(tmp_path / "run")
    save(own, 1)
    assert "was deleted during the run" in caplog.text
    assert own.last().step == 1 and RunFolder(tmp_path / "run").in_use()


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, 524])
def test_without_locks_a_live_job_keeps_its_folder_and_a_killed_one_s_opens(
    claim, tmp_path, monkeypatch, number
):
    def refuse(*_):
        raise OSError(number, "no locks here")

    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.3)
    first = claim(1, "killed")
    with pytest.raises(InputError, match="another job is using"):
        claim(1, "next")
    save(first, 1)
    monkeypatch.setattr(lease.Lease, "_beat", lambda self: None)
    assert claim(1, "next").last().step == 1
    with lock(tmp_path / "kernels.lock"), lock(tmp_path / "kernels.lock", timeout=0):
        pass


def test_a_requeued_job_takes_a_lock_that_outlived_its_node(tmp_path, monkeypatch):
    def claim(job, requeues):
        monkeypatch.setenv("SLURM_JOB_ID", job)
        monkeypatch.setenv("SLURM_RESTART_COUNT", requeues)
        (folder := RunFolder(tmp_path)).lock()
        return folder

    crashed, requeued = claim("7", "0"), claim("7", "1")
    with pytest.raises(InputError, match="another job is using"):
        claim("8", "2")
    save(Store(requeued.checkpoints, requeued.scratch), 1)
    for folder in (crashed, requeued):
        folder.close()


def test_a_lock_that_is_granted_on_each_node_evicts_no_live_job(claim, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *args: None)
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.3)
    host = threading.local()
    monkeypatch.setattr(heartbeat.socket, "gethostname", lambda: getattr(host, "name", "a"))
    first, host.name = claim(1), "b"
    with pytest.raises(InputError, match="another job is using"):
        claim(1, "theirs")
    save(first, 1)
    monkeypatch.setattr(lease.Lease, "_beat", lambda self: None)  # Its host has crashed.
    assert claim(1, "theirs").steps() == [1]
