"""Under `distribute`, a save that every rank makes happens once on each file system."""

import contextlib
import os
import pickle
import threading
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from hvdtrain import job as jobs
from hvdtrain.job.sync import Request, SyncPriority
from hvdtrain.keras_client.state import is_any_stepping
from hvdtrain.patches.patching import replaced
from hvdtrain.workers.script_code import script_line

T = TypeVar("T")


@dataclass
class _FileSystems:
    #: Maps a device number on this rank to a label for each rank. Ranks with equal labels share that file
    #: system.
    labels: dict[int, list[int]] = field(default_factory=dict)
    is_saving: bool = False


_file_systems = jobs.per_job(_FileSystems)


def applies() -> bool:
    """Whether to coordinate this save: only on the main thread, and not within another save."""
    if not jobs.is_distributed() or threading.current_thread() is not threading.main_thread():
        return False
    job = jobs.current()
    is_busy = _file_systems().is_saving or job.world.is_in_chief_section
    return job.has_distributed and not job.script and job.pid == os.getpid() and not is_busy


def once(path: str, save: Callable[[], T], otherwise: T) -> T:
    """Save on the first rank of each file system. The others wait, and get its error or `otherwise`.

    If only one rank makes this call, it saves alone, so a script may still save on just some ranks.
    """
    world = jobs.current().world
    with replaced(_file_systems(), "is_saving", True):
        group = _sync(path)
        if group[0] != world.rank:
            if error := world.receive(group[0]):
                raise error
            with contextlib.suppress(OSError):  # Opening the folder makes NFS refresh its cache of it.
                os.close(os.open(_folder_of(path), os.O_RDONLY))
            return otherwise
        outcome: Exception | None = RuntimeError(f"rank {group[0]} did not finish saving")
        try:
            with world.long_phase("saving"):
                result, outcome = save(), None
            return result
        except Exception as error:
            outcome = error if _survives_pickling(error) else RuntimeError(f"{type(error).__name__}: {error}")
            raise
        finally:
            for rank in group[1:]:
                world.send(outcome, rank)


def _sync(path: str) -> list[int]:
    """Return the ranks that are saving to this path on this rank's file system."""
    job, systems = jobs.current(), _file_systems()
    world, device = job.world, _folder_of(path).stat().st_dev
    # The other ranks may be waiting for this rank's gradients, and would never reach the sync.
    if is_any_stepping():
        return [world.rank]
    request = Request.NONE if device in systems.labels else Request.CHECK
    place = f"saving {path}, at {script_line()}"
    synced = job.synchronizer.sync(place, request=request, priority=SyncPriority.OPTIONAL)
    if synced.full and Request.CHECK in synced.requests:
        systems.labels[device] = _probe(_folder_of(path))
    labels = systems.labels.get(device) or [world.hosts.index(host) for host in world.hosts]
    present = list(range(world.size)) if synced.full else synced.present
    return [rank for rank in present if labels[rank] == labels[world.rank]]


def _probe(folder: Path) -> list[int]:
    """Find which ranks share this folder: each creates a marker file, and looks for the others'.

    Return a label for each rank. If the folder is not writable, the ranks are grouped by host.
    """
    world = jobs.current().world
    name = world.broadcast(f".hvdtrain-{uuid.uuid4().hex}")
    marks = [folder / f"{name}-{rank}" for rank in range(world.size)]
    with contextlib.suppress(OSError):
        marks[world.rank].touch()
    world.barrier()
    seen = next((rank for rank, mark in enumerate(marks) if mark.exists()), world.hosts.index(world.host))
    labels = world.allgather(seen)
    with contextlib.suppress(OSError):
        marks[world.rank].unlink()
    world.barrier()
    return labels


def _folder_of(path: str) -> Path:
    return next(each for each in Path(os.path.abspath(path), "x").parents[1:] or [Path("/")] if each.is_dir())


def _survives_pickling(error: Exception) -> bool:
    try:
        return type(pickle.loads(pickle.dumps(error))) is type(error)
    except Exception:
        return False
