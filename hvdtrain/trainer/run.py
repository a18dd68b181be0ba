"""A run's folder from start to end: claiming it, finding and writing checkpoints, and the files it leaves."""

import hashlib
import logging
import signal
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from hvdtrain import cluster
from hvdtrain.checkpoint import Checkpoint, Checkpoints, RunFolder
from hvdtrain.checkpoint.files import replacing
from hvdtrain.cluster import World, supervised
from hvdtrain.cluster.versions import loaded_versions
from hvdtrain.cluster.world import agreed
from hvdtrain.errors import InputError
from hvdtrain.trainer.client import Client, Position
from hvdtrain.trainer.records import Listener, Started
from hvdtrain.trainer.settings import flag
from hvdtrain.trainer.values import duration

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    folder: Path
    every: int | str | None
    keep: int
    restart: bool = False
    #: Words a setting for a message, as the user would type it.
    spell: Callable[..., str] = flag
    #: False for a folder that gets checkpoints and nothing else.
    writes_files: bool = True
    #: Which of a script's fits this is, and how many steps the earlier ones took.
    fit: int = 1
    first_step: int = 0


class Run:
    """Every method is collective. Until `start`, the folder stays as it is, so a refusal loses nothing."""

    def __init__(self, world: World, options: RunOptions, listener: Listener) -> None:
        self.world, self.options, self.listener = world, options, listener
        self.folder = RunFolder(options.folder, options.spell("output_dir"))
        self.found: Checkpoint | None = None
        self._held = ExitStack()
        #: The position and the number of the last checkpoint.
        self._saved, self._number = Position(), 0
        self._config: dict[str, Any] = {}

    def __enter__(self) -> Self:
        world, folder = self.world, self.folder
        with ExitStack() as held:
            for number, handler in cluster.catch_signals().items():
                if handler is not None:
                    held.callback(signal.signal, number, handler)
            held.callback(folder.close)
            if self.options.restart and world.on_chief(self._restarted_already):
                self.options = replace(self.options, restart=False)
            world.on_chief(self._claim)
            store = folder.checkpoints_of(self.options.fit)
            self.checkpoints = Checkpoints(world, store, keep=self.options.keep, scratch=folder.scratch)
            held.callback(self.checkpoints.wait)
            supervised.tell("saving", possible=True)
            held.callback(supervised.tell, "saving", possible=False)
            self.found = None if self.options.restart else self.checkpoints.find()
            self._held = held.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._held.close()

    def refusal(self, differences: list[str]) -> Exception:
        spell = self.options.spell
        return agreed(
            InputError(
                f"{self.folder.path} holds a different run:\n  " + "\n  ".join(differences) + "\n"
                f"To resume it, give the earlier values. To start afresh, give another "
                f"{spell('output_dir')}, or {spell('restart', True)}, which moves the old run aside."
            )
        )

    def restore(self, client: Client) -> dict[str, np.ndarray]:
        assert self.found is not None
        return self.checkpoints.restore(self.found, client.layout())

    def start(self, client: Client, total_steps: int | None, **config: Any) -> None:
        """`config` has the entries of config.json that a checkpoint does not need."""
        world, position, given = self.world, client.position, supervised.supervision()
        self._config = {**config, "hosts": world.hosts, "versions": loaded_versions()}
        self._config |= {"supervisor": given.supervisor} if given else {}
        self._saved, self._number = replace(position), self.found.step if self.found else 0
        if self.options.restart and (aside := world.on_chief(self.folder.move_aside)):
            log.info("moved the old run to %s", aside)
        config = self.write_config(client)
        self.checkpoints.tidy(self._number)
        started = Started(
            folder=self.folder,
            config=config,
            step=position.step,
            evaluated_step=position.evaluated_step,
            total_steps=total_steps,
        )
        if self.options.writes_files:
            world.on_chief(lambda: self.folder.summary.unlink(missing_ok=True))
            world.on_chief(lambda: self.listener.started(started))

    def write_config(self, client: Client) -> dict[str, Any]:
        config = {**client.describe(), **self._config}
        if self.options.writes_files and self.world.is_chief:
            self.folder.write_config(config)
        return config

    def is_due(self, position: Position) -> bool:
        every, first = self.options.every, self.options.first_step
        if isinstance(every, str):
            return position.clock - self._saved.clock >= duration(every) and position.step > self._saved.step
        return every is not None and (position.step - first) // every > (self._saved.step - first) // every

    def has_saved(self, position: Position) -> bool:
        return (position.step, position.epoch) == (self._saved.step, self._saved.epoch)

    def has_lost_its_checkpoint(self) -> bool:
        """As when the folder was deleted. The next save then takes the lost one's number."""
        lost = bool(self._number) and not self.checkpoints.holds(self._number)
        self._number -= lost
        return lost

    def save(self, client: Client) -> None:
        position, options, is_first = client.position, self.options, not self._number
        state, own = client.snapshot()
        # A script's epoch may end after a save of its last step, and then takes the next number.
        self._saved, self._number = (
            replace(position),
            max(position.step - options.first_step, self._number + 1),
        )
        info = {**client.describe(), **own, "position": asdict(position)}
        score = position.score if position.evaluated_step == position.step else None
        self.checkpoints.save(self._number, state, info, layout=client.layout(), score=score)
        if is_first and options.fit > 1:
            self.checkpoints.retire(self.folder.checkpoints_of(options.fit - 1))

    def amend(self, position: Position) -> None:
        """Give the last checkpoint the evaluation that followed it."""
        self.checkpoints.amend(self._number, {"position": asdict(position)}, score=position.score)

    def finish(self, client: Client, *, interrupted: bool = False) -> None:
        """Write the model, if the run has ended, and the summary."""
        self.checkpoints.wait()
        if not self.options.writes_files:
            return
        with self.world.long_phase("saving the model"):
            model = client.final_model()
        position, described = client.position, client.describe()
        reason = None if interrupted else client.stop_reason()
        summary = {
            "status": {"epochs": "complete", None: "interrupted"}.get(reason, "stopped"),
            "stop_reason": reason or "signal",
            **{key: described[key] for key in ("recipe", "world_size", "engine", "compression")},
            **{key: described["settings"][key] for key in ("strategy", "optimizer")},
            "global_batch_size": described["global_batch_size"],
            "steps": position.step,
            "epochs": position.epoch,
            "seconds": position.seconds,
            "images_per_second": position.examples / position.seconds if position.seconds else None,
            "bytes_sent": position.bytes_sent,
            **client.summarize(),
        }

        def write() -> None:
            if reason:
                self._export(model)
            summary["weights_sha256"] = _checksum(model.weights)
            self.listener.ended(summary)
            self.folder.write_summary(summary)  # Last, as a rerun then does nothing.

        self.world.on_chief(write)

    def _export(self, model: Any) -> None:
        self.folder.scratch()
        try:
            with replacing(self.folder.model) as scratch:
                model.save(scratch)
        except (NotImplementedError, TypeError) as error:
            log.warning("no %s, as Keras cannot save this model: %s", self.folder.model, error)

    def _restarted_already(self) -> bool:
        """A restart is meant for a supervisor's first launch only."""
        given = supervised.supervision()
        return given is not None and self.folder.read_config().get("supervisor") == given.supervisor

    def _claim(self) -> None:
        self.folder.lock()
        spell = self.options.spell
        if self.options.writes_files and not self.options.restart and self.folder.holds_foreign_files():
            raise InputError(
                f"{spell('output_dir')} {self.folder.path} holds results that hvdtrain did not write, and "
                f"would overwrite: give another folder, or {spell('restart', True)}, which moves them aside"
            )


def _checksum(weights: list[Any]) -> str:
    digest = hashlib.sha256()
    for weight in weights:
        digest.update(np.ascontiguousarray(weight.numpy()).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
