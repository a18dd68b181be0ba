"""Under `hvdtrain run`: checkpoints in which each worker saves its own state, when rank 0 says so."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from hvdtrain.checkpoint import Checkpoints
from hvdtrain.job import Job


class CheckpointsWithWorkers:
    """A proxy for `Checkpoints` that calls each method on every rank."""

    def __init__(
        self,
        job: Job,
        folder: Path,
        *,
        keep: int,
        scratch: Callable[[], Path],
        upload: Callable[[], None] | None,
    ) -> None:
        def own(rank: int) -> dict[str, Any]:
            """Only rank 0 calls `scratch` and `upload`. A worker gets a dummy, to show that there is one."""
            return {"upload": upload and dict} if rank else {"scratch": scratch, "upload": upload}

        self._job = job
        self.on_each_rank = job.everywhere(_open, job, folder.absolute(), keep, own=own, keeps=True)
        self.check = self.on_each_rank.check

    @property
    def seconds(self) -> float:
        return self.on_each_rank.seconds

    def wait(self) -> None:
        self._job.clean_up(self.on_each_rank.wait)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            given = (each.absolute() if isinstance(each, Path) else each for each in arguments)
            return self._job.everywhere(partial(getattr(self.on_each_rank, method), **options), *given)

        return call


def _open(job: Job, folder: Path, keep: int, options: dict[str, Any]) -> Checkpoints:
    return Checkpoints(job.world, folder, keep=keep, **options)
