"""Saves and restores across ranks. Each rank writes its own state on its own host, so little is sent."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from hvdtrain.checkpoint.store import SHARED, Arrays, Checkpoint, Store
from hvdtrain.cluster import World, supervised
from hvdtrain.cluster.world import name_ranks
from hvdtrain.errors import InputError

log = logging.getLogger(__name__)

#: A smaller frozen array is not worth a file of its own.
_MIN_FROZEN_BYTES = 1 << 16
#: The setup that the ranks' private state is valid for. Its keys are those of `_LAYOUT_WORDS`.
PrivateLayout = dict[str, Any]
_LAYOUT_WORDS = {
    "ranks": "the number of ranks",
    "engine": "the engine",
    "wire": "the wire format",
    "strategy": "the strategy",
    "hosts": "the ranks' placement on the hosts",
}
#: The process has one writing thread, so that its collectives come in the same order on every rank.
_writer = ThreadPoolExecutor(1, "hvdtrain-checkpoint")


@dataclass
class State:
    """Copies of the arrays to save, grouped by what becomes of them when the number of ranks changes."""

    #: The same on every rank.
    replicated: dict[str, np.ndarray] = field(default_factory=dict)
    #: Different on each rank, and replaced by their mean over the ranks if the layout changes.
    per_rank: dict[str, np.ndarray] = field(default_factory=dict)
    #: Different on each rank, and dropped if the layout changes.
    private: dict[str, np.ndarray] = field(default_factory=dict)
    #: The names of the replicated arrays that training never changes.
    frozen: set[str] = field(default_factory=set)


class Checkpoints:
    """A `Store`, used by all ranks together. Writes run in the background, in order, until `wait`.

    Every method except `check` is collective. A write that fails raises on rank 0, in a later call.
    """

    def __init__(
        self,
        world: World,
        folder: Path,
        *,
        keep: int = 3,
        scratch: Callable[[], Path] | None = None,
        upload: Callable[[], None] | None = None,
    ) -> None:
        """With `upload`, rank 0 writes the state of all ranks, and calls `upload` after each change."""
        self._upload = upload
        #: How long the latest write took in the background.
        self.seconds = 0.0
        self._world, self._store, self._keep = world, Store(folder.absolute(), scratch), keep
        self._scratch = scratch
        self._background = world.background
        self._pending: list[Future] = []
        self._warned = False

    def find(self) -> Checkpoint | None:
        """Return the newest intact checkpoint, without changing anything on disk."""
        return self._world.on_chief(self._last)

    def holds(self, step: int) -> bool:
        self.wait()
        return self._world.on_chief(lambda: step in self._store.steps())

    def remove_failed_saves(self, resumed_step: int) -> None:
        """Clear away failed saves. Call it once, before the first `save`."""
        self._world.on_chief(lambda: self._store.remove_failed_saves(resumed_step))

    def save(
        self,
        step: int,
        state: State,
        info: dict[str, Any],
        *,
        layout: PrivateLayout,
        score: float | None = None,
    ) -> None:
        """Queue a save. `layout` describes what `state.private` depends on. Do not change `info` later."""
        self.wait()  # Otherwise a slow disk would let copies of the state pile up in memory.
        self._in_background(self._write, step, state, info, layout, score)

    def amend(self, step: int, info: dict[str, Any], *, score: float | None) -> None:
        """Give a saved step its score, and replace entries of its `info`."""
        if self._world.is_chief:
            self._in_background(self._store.amend, step, info, score)
        self._in_background(self._prune, self._store, self._keep)  # Another checkpoint may now be the best.

    def keep_last_only(self, folder: Path) -> None:
        """Once the saves so far are written, keep only the last checkpoint in another folder."""
        self._in_background(self._prune, Store(folder.absolute(), self._scratch), 1, False)

    def drop_weights(self, folder: Path, by: int) -> None:
        """Drop the weights of the earlier fit in `folder`, which fit number `by` has continued from."""
        if self._world.is_chief:
            self._in_background(Store(folder.absolute(), self._scratch).drop_weights, by)
        self.keep_last_only(folder)

    def check(self) -> None:
        while self._pending and self._pending[0].done():
            self._pending.pop(0).result()

    def wait(self) -> None:
        with self._world.long_phase("saving"):
            while self._pending:
                self._pending.pop(0).result()

    def restore(self, checkpoint: Checkpoint, layout: PrivateLayout) -> dict[str, np.ndarray]:
        """Return this rank's saved arrays.

        If the layout has changed or a rank's part is lost, every rank gets the mean of the per-rank arrays.
        """
        world, saved = self._world, checkpoint.info["per_rank"]
        with world.long_phase("restoring"):
            arrays: dict[str, np.ndarray] = world.on_chief(lambda: checkpoint.read(SHARED))
            if not saved["bytes"]:
                return arrays
            then = layout | saved["layout"]
            if changed := [key for key in _LAYOUT_WORDS if then.get(key) != layout.get(key)]:
                reason = f"{_LAYOUT_WORDS[changed[0]]} has changed"
            else:
                own, lost = self._own_part(checkpoint)
                if not lost:
                    return arrays | own
                reason = f"the state of {name_ranks(lost, world.hosts)} is missing"
            return arrays | world.on_chief(lambda: _means(checkpoint, set(arrays), reason))

    def _last(self) -> Checkpoint | None:
        found, given = self._store.last(), supervised.supervision()
        if not found and given and str(self._store.folder) in given.saved:
            raise InputError(
                f"{self._world.host} has no checkpoint in {self._store.folder}, where an earlier launch "
                "saved. To outlive rank 0's host, a run needs a folder that all hosts share"
            )
        return found

    def _own_part(self, checkpoint: Checkpoint) -> tuple[dict[str, np.ndarray], list[int]]:
        """Return this rank's part, and the ranks whose parts are lost. Rank 0 sends what a host lacks."""
        world = self._world
        own_folder = self._store.folder / checkpoint.path.name
        here = checkpoint if world.is_chief else replace(checkpoint, path=own_folder)
        found = world.allgather(here.has(_part(world.rank)))
        lacking = [rank for rank in range(world.size) if not found[rank]]
        if lost := world.on_chief(lambda: [rank for rank in lacking if not here.has(_part(rank))]):
            return {}, lost
        for rank in lacking if world.is_chief else ():
            world.send(here.read(_part(rank)), rank)
        return here.read(_part(world.rank)) if found[world.rank] else world.receive(0), []

    def _in_background(self, work: Callable[..., object], *arguments: Any) -> None:
        self._pending.append(_writer.submit(work, *arguments))

    def _write(
        self, step: int, state: State, info: dict[str, Any], layout: PrivateLayout, score: float | None
    ) -> None:
        world, own = self._background, {**state.per_rank, **state.private}
        world.barrier()  # Wait until every host has finished pruning.
        digest, began = None, time.monotonic()
        problem = "a cloud folder" if self._upload and own and not world.is_chief else None
        if own and not (world.is_chief or problem):
            try:
                digest = self._store.write_rank_part(step, _part(world.rank), own)
            except OSError as error:
                problem = error.strerror or str(error)
        reports = world.gather((digest, problem, sum(array.nbytes for array in own.values())))
        if problem:
            world.send(own, 0)
        try:
            if world.is_chief:
                large = sorted(n for n in state.frozen if state.replicated[n].nbytes >= _MIN_FROZEN_BYTES)
                frozen = self._store.write_frozen({name: state.replicated[name] for name in large})
                shared = {name: each for name, each in state.replicated.items() if name not in frozen}
                parts: dict[str, Arrays] = {SHARED: shared, **({_part(0): own} if own else {})}
                parts |= self._receive({rank: each[1] for rank, each in enumerate(reports) if each[1]})
                per_rank = {
                    "layout": layout,
                    "bytes": sum(size for _, _, size in reports),
                    "ranks": world.size,
                    "averaged": list(state.per_rank),
                    "parts": {_part(rank): each[0] for rank, each in enumerate(reports) if each[0]},
                }
                info = info | {"per_rank": per_rank, "frozen": frozen}
                self._store.write(step, parts.items(), info, score)
        finally:
            self._prune(self._store, self._keep)
        self.seconds = time.monotonic() - began
        if world.is_chief:
            supervised.tell("saved", folder=str(self._store.folder), step=step)

    def _receive(self, problems: dict[int, str]) -> dict[str, Arrays]:
        if problems and not (self._warned or self._upload):
            self._warned, where = True, name_ranks(problems, self._world.hosts)
            log.warning(
                "%s cannot write to %s (%s), so each save sends its state to rank 0 uncompressed",
                *(where, self._store.folder, next(iter(problems.values()))),
            )
        return {_part(rank): self._background.receive(rank) for rank in problems}

    def _prune(self, store: Store, keep: int, keep_best: bool = True) -> None:
        world, steps = self._background, None
        try:
            if world.is_chief:
                store.prune(keep, keep_best=keep_best)
                store.prune_frozen()
                steps = store.steps()
                if self._upload:
                    self._upload()
        finally:
            steps = world.broadcast(steps)
        if steps is not None:
            store.prune_rank_parts("rank-*" if world.is_chief else _part(world.rank), steps)


def _part(rank: int) -> str:
    return f"rank-{rank}"


def _means(checkpoint: Checkpoint, shared: set[str], reason: str) -> dict[str, np.ndarray]:
    """Average the ranks' parts that this host has. Residuals are dropped unless it has all of them."""
    saved = checkpoint.info["per_rank"]
    ranks = saved["ranks"]
    parts = list(filter(checkpoint.has, map(_part, range(ranks))))
    whole = len(parts) == ranks
    source = "the earlier ranks" if whole else f"the {len(parts)} of {ranks} ranks that rank 0 can read"
    log.info("%s, so all ranks go on from the average of %s", reason, source)
    names = [n for n in saved["averaged"] if whole or not (n in shared or "residual/" in n)]
    totals: dict[str, Any] = dict.fromkeys(names, 0.0)
    for part in parts:
        arrays = checkpoint.read(part)
        totals = {name: total + arrays[name].astype(np.float64) for name, total in totals.items()}
    return {name: np.asarray(total / len(parts), arrays[name].dtype) for name, total in totals.items()}
