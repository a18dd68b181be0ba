"""A run's folder from start to end: claiming it, finding and writing checkpoints, and the files it leaves."""

import hashlib
import logging
import os
import signal
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from hvdtrain import cluster
from hvdtrain.checkpoint import Checkpoint, Checkpoints, RunFolder, cloud, migrate
from hvdtrain.checkpoint.files import replacing, unused_name
from hvdtrain.cluster import World, supervised
from hvdtrain.cluster.versions import loaded_versions
from hvdtrain.cluster.world import agreed
from hvdtrain.errors import InputError
from hvdtrain.masking import masked, masked_command, masked_script_command
from hvdtrain.patches.weights import only_variables
from hvdtrain.trainer.client import Client, Position
from hvdtrain.trainer.records import Listener, Started
from hvdtrain.trainer.settings import flag
from hvdtrain.trainer.values import duration

log = logging.getLogger(__name__)

#: By default a run saves every `DEFAULT_SECONDS` of training, or less often if saving would take more than
#: `_MOST_SHARE` of the time.
DEFAULT_SECONDS, _MOST_SHARE = 600.0, 0.05


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    #: A path, or the URL of a folder in a bucket.
    folder: str
    every: int | str | None
    keep: int
    restart: bool = False
    #: Formats a setting for a message, as the user would type it.
    format_option: Callable[..., str] = flag
    #: False for a folder that gets checkpoints and nothing else.
    writes_files: bool = True
    #: Which of a script's fits this is, and how many steps the earlier ones took.
    fit: int = 1
    first_step: int = 0
    #: Pairs of fit numbers: an earlier fit, and the later one that continued from its weights.
    superseded: tuple[tuple[int, int], ...] = ()
    #: False for one of hvdtrain's own commands.
    is_script: bool = True

    def __post_init__(self) -> None:
        # A script may change its working directory, and that must not move the run folder.
        if self.is_script and not cloud.is_remote(self.folder):
            object.__setattr__(self, "folder", str(Path(self.folder).expanduser().absolute()))


class Run:
    """A stored run. Every method is collective.

    The folder's contents are not changed until `start`, so a refused run loses nothing.
    """

    def __init__(
        self,
        world: World,
        options: RunOptions,
        listener: Listener,
        open_checkpoints: Callable[..., Checkpoints] = Checkpoints,
        choose_fit: Callable[["Run"], RunOptions] | None = None,
    ) -> None:
        """`world` has the ranks that call these methods. Workers take part only through the checkpoints.

        `choose_fit` is called once the folder is locked, and returns options that name a script's fit.
        """
        self.world, self.options, self.listener = world, options, listener
        self._open_checkpoints, self._choose_fit = open_checkpoints, choose_fit
        self._mirror: cloud.Mirror | None = None
        self.folder = RunFolder(world.on_chief(self._locate), options.format_option("output_dir"))
        self._seconds_between_saves = DEFAULT_SECONDS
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
            if self._mirror:
                held.callback(self._mirror.close)
            if self.options.restart and world.on_chief(self._restarted_already):
                self.options = replace(self.options, restart=False)
            world.on_chief(self._lock)
            if self._choose_fit:
                self.options = self._choose_fit(self)
            store = folder.checkpoints_of(self.options.fit)
            upload = self._upload if cloud.is_remote(self.options.folder) else None
            self.checkpoints = self._open_checkpoints(
                world, store, keep=self.options.keep, scratch=folder.scratch, upload=upload
            )
            held.callback(self.checkpoints.wait)
            supervised.tell("saving", possible=True)
            held.callback(supervised.tell, "saving", possible=False)
            self.found = None if self.options.restart else self.checkpoints.find()
            self._held = held.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error:
            self.listener.failed(error)
        self._held.close()

    def refusal(self, differences: list[str]) -> Exception:
        format_option, shown = self.options.format_option, differences[:5]
        shown += [f"and {len(differences) - 5} more"] * (len(differences) > 5)
        cure = (
            f", or {format_option('restart', True)}, which moves the old run aside"
            * self.options.writes_files
        )
        return agreed(
            InputError(
                f"{self.options.folder} holds a different run:\n  " + masked("\n  ".join(shown)) + "\n"
                f"To resume it, give the earlier values. To start afresh, give another "
                f"{format_option('output_dir')}{cure}."
            )
        )

    def refuse_differences(self, differences: list[str], may_change: Callable[[str], bool]) -> list[str]:
        """After a run has diverged, allow the differences that `may_change` accepts, and return them."""
        step = self.found.info.get("diverged") if self.found else None
        if refused := [each for each in differences if not (step and may_change(each))]:
            raise self.refusal(refused)
        for change in differences:
            log.info("the run diverged at step %d, so it may resume although %s", step, change)
        return differences

    def restore(self, client: Client) -> dict[str, np.ndarray]:
        assert self.found is not None
        return self.checkpoints.restore(self.found, client.layout())

    def start(self, client: Client, total_steps: int | None, **config: Any) -> None:
        """`config` has the entries of config.json that a checkpoint does not need."""
        world, position, given = self.world, client.position, supervised.supervision()
        world.on_chief(self._refuse_foreign_files)  # A script's callbacks have opened their files by now.
        # The claim comes last, because a job that is then refused must not take the bucket from a running
        # one.
        world.on_chief(self._claim_the_bucket)
        mask = masked_script_command if self.options.is_script else masked_command
        config |= {"command": mask(config["command"])}
        config |= {"slurm_job": os.environ["SLURM_JOB_ID"]} if "SLURM_JOB_ID" in os.environ else {}
        self._config = {**config, "hosts": client.replica.world.hosts, "versions": loaded_versions()}
        self._config |= {"supervisor": given.supervisor} if given else {}
        self._saved, self._number = replace(position), self.found.step if self.found else 0
        if self.options.restart and (aside := world.on_chief(self._move_aside)):
            log.info("moved the old run to %s", aside)
        config = self.write_config(client)
        self.checkpoints.remove_failed_saves(self._number)
        started = Started(
            folder=self.folder,
            config=config,
            step=position.step,
            evaluated_step=position.evaluated_step,
            total_steps=total_steps,
        )
        if self.options.writes_files:
            world.on_chief(self._reopen)
            world.on_chief(lambda: self.listener.started(started))

    def write_config(self, client: Client) -> dict[str, Any]:
        config = {**client.describe(), **self._config}
        if self.options.writes_files and self.world.is_chief:
            self.folder.write_config(config)
        return config

    def is_due(self, position: Position) -> bool:
        every, first = self.options.every, self.options.first_step
        if not isinstance(every, int):
            seconds = duration(every) if every else self._seconds_between_saves
            return position.clock - self._saved.clock >= seconds and position.step > self._saved.step
        return (position.step - first) // every > (self._saved.step - first) // every

    def has_saved(self, position: Position) -> bool:
        return (position.step, position.epoch) == (self._saved.step, self._saved.epoch)

    def has_lost_its_checkpoint(self) -> bool:
        """Whether the last checkpoint is gone, as when the folder was deleted. The next reuses its number."""
        lost = bool(self._number) and not self.checkpoints.holds(self._number)
        self._number -= lost
        return lost

    def save(self, client: Client) -> None:
        position, options, is_first = client.position, self.options, not self._number
        began, (state, own) = time.monotonic(), client.snapshot()
        # The number is usually the step. A script may save both after an epoch's last step and at the epoch's
        # end, and the second save then takes the next number.
        self._number = max(position.step - options.first_step, self._number + 1)
        self._saved = replace(position)
        info = {**client.describe(), **own, "position": asdict(position)}
        self.checkpoints.save(self._number, state, info, layout=client.layout(), score=position.current_score)
        if is_first and options.fit > 1:
            self.checkpoints.keep_last_only(self.folder.checkpoints_of(options.fit - 1))
            for earlier, later in options.superseded:
                self.checkpoints.drop_weights(self.folder.checkpoints_of(earlier), later)
        if options.every is None:
            cost = self.world.broadcast(time.monotonic() - began + self.checkpoints.seconds)
            self._seconds_between_saves = max(DEFAULT_SECONDS, cost / _MOST_SHARE)

    def note_divergence(self, step: int) -> None:
        if self._number:
            self.checkpoints.amend(self._number, {"diverged": step}, score=self._saved.current_score)
        self.checkpoints.wait()
        if self.options.writes_files:
            self.world.on_chief(
                lambda: self._write_summary({"status": "failed", "stop_reason": "diverged", "steps": step})
            )

    def amend(self, position: Position) -> None:
        """Add the result of the evaluation that followed the last checkpoint to that checkpoint."""
        self._saved = replace(position)
        self.checkpoints.amend(self._number, {"position": asdict(position)}, score=position.score)

    def finish(self, client: Client, *, interrupted: bool = False, diverged: bool = False) -> None:
        """Write the model, if the run has ended, and the summary."""
        self.checkpoints.wait()
        if not self.options.writes_files:
            self.world.on_chief(self._flush)
            return
        with self.world.long_phase("saving the model"):
            model = client.final_model()
        position, described = client.position, client.describe()
        reason = None if interrupted else "diverged" if diverged else client.stop_reason()
        speed = "examples_per_second" if self.options.is_script else "images_per_second"
        summary = {
            "status": {"epochs": "complete", "diverged": "failed", None: "interrupted"}.get(
                reason, "stopped"
            ),
            "stop_reason": reason or "signal",
            **{key: described[key] for key in ("recipe", "world_size", "engine", "compression")},
            **{key: described["settings"][key] for key in ("strategy", "optimizer")},
            "global_batch_size": described["global_batch_size"],
            "steps": position.step,
            "epochs": position.epoch,
            "seconds": position.seconds,
            speed: position.examples / position.seconds if position.seconds else None,
            "bytes_sent": position.bytes_sent,
            **client.summarize(),
        }

        def write() -> None:
            if reason and not diverged:
                summary.update(self._export(model))
            summary["weights_sha256"] = _checksum(only_variables(model.weights))
            self.listener.ended(summary)
            self._write_summary(summary)  # The summary comes last, since a rerun that finds one does nothing.

        self.world.on_chief(write)

    def _export(self, model: Any) -> dict[str, str]:
        """Write the final model, and return the summary's entries that say where it is."""
        self.folder.scratch()
        path = self.folder.place_for_the_model()
        try:
            with replacing(path) as scratch, warnings.catch_warnings(action="ignore", category=UserWarning):
                model.save(scratch)
        except (NotImplementedError, TypeError, ValueError, AttributeError, LookupError) as error:
            return self._export_weights(model, path, " ".join(str(error).split()).partition(". ")[0])
        if path == self.folder.model:
            self.folder.claim_the_model()
        else:
            log.info("%s is a file of your own, so the final model is %s", self.folder.model, path.name)
        return {"model_file": path.name}

    def _export_weights(self, model: Any, unwritten: Path, reason: str) -> dict[str, str]:
        """Save only the weights, for a model that Keras cannot serialize, as when `get_config` is missing."""
        with replacing(self.folder.weights) as scratch:
            model.save_weights(scratch)
        if unwritten.exists():  # An earlier fit's model must not be mistaken for the final one.
            unwritten.rename(f"{unused_name(unwritten.with_suffix(''), _has_model)}.keras")
        log.warning(
            "no %s, as Keras cannot save this model: %s. Its weights are in %s, for `model.load_weights`",
            *(unwritten, reason, self.folder.weights.name),
        )
        return {"model_file": self.folder.weights.name, "model_error": masked(reason)}

    def _write_summary(self, summary: dict[str, Any]) -> None:
        self.folder.write_summary(summary)
        self._flush()

    def _locate(self) -> Path:
        if cloud.is_remote(self.options.folder):
            self._mirror = cloud.mirror_of(self.options.folder)
            with self._refusing_a_bucket_in_use():
                self._mirror.open()
        return self._mirror.path if self._mirror else Path(self.options.folder).expanduser()

    def _upload(self) -> None:
        if self._mirror:
            self._mirror.upload()

    def _flush(self) -> None:
        if self._mirror:
            self._mirror.flush()

    def _move_aside(self) -> Path | str | None:
        aside = self.folder.move_aside()
        if not (aside and self._mirror):
            return aside
        url = self._mirror.keep_aside(aside)
        self._flush()  # The bucket must not hold the old run's checkpoints beside the new one's.
        return url

    def _reopen(self) -> None:
        if self.found and migrate.wrote_the_model(self.found.info, self.folder.read_summary()):
            self.folder.claim_the_model()
        self.folder.summary.unlink(missing_ok=True)
        self._upload()

    def _restarted_already(self) -> bool:
        """Whether this job has restarted the run before. If so, a relaunch or a requeue resumes instead."""
        config, given = self.folder.read_config(), supervised.supervision()
        requeued = os.environ.get("SLURM_RESTART_COUNT", "0") != "0"
        return (given is not None and config.get("supervisor") == given.supervisor) or (
            requeued and config.get("slurm_job") == os.environ.get("SLURM_JOB_ID")
        )

    def _lock(self) -> None:
        self.folder.lock()
        self._refuse_foreign_files()

    def _claim_the_bucket(self) -> None:
        if self._mirror:
            with self._refusing_a_bucket_in_use():
                self._mirror.claim()

    @contextmanager
    def _refusing_a_bucket_in_use(self) -> Iterator[None]:
        try:
            yield
        except BlockingIOError:
            raise InputError(
                f"another job is using the run folder {self.options.folder}: wait, or give another "
                f"{self.options.format_option('output_dir')}"
            ) from None

    def _refuse_foreign_files(self) -> None:
        format_option = self.options.format_option
        if self.options.writes_files and not self.options.restart and self.folder.holds_foreign_files():
            raise InputError(
                f"{format_option('output_dir')} {self.options.folder} holds results that hvdtrain did not "
                "write, and would overwrite: give another folder, or "
                f"{format_option('restart', True)}, which moves them aside"
            )


def _has_model(stem: str) -> bool:
    return os.path.exists(f"{stem}.keras")


def _checksum(weights: list[Any]) -> str:
    digest = hashlib.sha256()
    for weight in weights:
        digest.update(np.ascontiguousarray(weight.numpy()).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
