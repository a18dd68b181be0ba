"""`fit`: Keras's arguments become a client of the loop, and a rerun finds its place among the fits."""

import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import keras

from hvdtrain import job as jobs
from hvdtrain.checkpoint import Checkpoints, Store, cloud, migrate
from hvdtrain.cluster import World
from hvdtrain.errors import EXIT_INTERRUPTED
from hvdtrain.job import Job
from hvdtrain.keras_client.callbacks import callback_list
from hvdtrain.keras_client.client import FitClient
from hvdtrain.keras_client.epochs import Epochs, iterator_for
from hvdtrain.keras_client.fit_identity import FitIdentity
from hvdtrain.keras_client.scale_up import scaled_rate
from hvdtrain.keras_client.state import ModelState
from hvdtrain.keras_client.worker_checkpoints import CheckpointsWithWorkers
from hvdtrain.patches import compat, fit_internals, probes
from hvdtrain.patches.weights import only_variables
from hvdtrain.reporting import logs
from hvdtrain.reporting.listeners import script_listener
from hvdtrain.trainer.client import Position
from hvdtrain.trainer.loop import Loop
from hvdtrain.trainer.records import Listener
from hvdtrain.trainer.run import Run, RunOptions
from hvdtrain.updates.optimizer import optimizers_of

log = logging.getLogger(__name__)


@dataclass
class FinishedFits:
    """Those that this process has finished in one folder, whichever models they trained."""

    #: For each, the ids of its model's weights.
    weights: list[frozenset[str]] = field(default_factory=list)
    position: Position = field(default_factory=Position)
    outcomes: list[dict[str, Any]] = field(default_factory=list)

    def superseded(self, weights: frozenset[str], keep: int) -> tuple[tuple[int, int], ...]:
        """Return the fit whose weights the next one will delete, and the fit that continued it."""
        same = [number for number, each in enumerate([*self.weights, weights], 1) if each == weights]
        return ((same[-keep - 1], same[-keep]),) if len(same) > keep else ()


#: By run folder.
finished_fits: Callable[[], dict[str, FinishedFits]] = jobs.per_job(dict)


def _weights_of(model: keras.Model) -> frozenset[str]:
    return frozenset(map(compat.variable_id, only_variables(model.weights)))


def fit(
    model: keras.Model,
    state: ModelState | None,
    options: RunOptions | None,
    checks_replicas: bool,
    loading: dict[str, Any],
    x: Any = None,
    y: Any = None,
    batch_size: int | None = None,
    epochs: int = 1,
    verbose: Any = "auto",
    callbacks: Any = None,
    validation_split: float = 0.0,
    validation_data: Any = None,
    shuffle: bool = True,
    class_weight: Any = None,
    sample_weight: Any = None,
    initial_epoch: int = 0,
    steps_per_epoch: int | None = None,
    validation_steps: int | None = None,
    validation_batch_size: int | None = None,
    validation_freq: Any = 1,
) -> Any:
    fit_internals.require_compiled(model, "fit")
    if (most := getattr(keras.config, "max_epochs", lambda: None)()) and most < epochs:
        warnings.warn(f"Limiting epochs to {most}", stacklevel=2)
        epochs = most
    if validation_split and validation_data is None:
        (x, y, sample_weight), validation_data = fit_internals.split_off_validation(
            model, (x, y, sample_weight), validation_split
        )
    validation = None
    if validation_data is not None:
        unpacked = keras.utils.unpack_x_y_sample_weight(validation_data)
        validation = dict(zip(("x", "y", "sample_weight"), unpacked, strict=True))
        validation |= {
            "batch_size": validation_batch_size or batch_size,
            "steps": validation_steps,
            **loading,
        }
    given = {"x": x, "y": y, "sample_weight": sample_weight, "class_weight": class_weight, "shuffle": shuffle}
    given |= {"batch_size": batch_size, "steps_per_epoch": steps_per_epoch}
    planned = range(initial_epoch, epochs)
    data = Epochs(
        model, state, iterator_for(model, state, "train", planned=planned, **given, **loading), "train"
    )

    job = jobs.current()
    job.synchronizer.sync("the start of fit")
    # Callbacks that follow an epoch's progress must agree on its length.
    is_sharded = bool(state and state.options.is_sharded("train"))
    lengths = job.script_world.allgather(data.length) if is_sharded else [data.length]
    steps = None if None in lengths else max(filter(None, lengths), default=0)
    if state and state.options.scale_up:
        for optimizer in optimizers_of(model).values():
            scaled_rate(optimizer, steps)
        steps = data.batches_per_epoch
    callbacks = callback_list(model, callbacks, verbose, add_history=True, epochs=epochs, steps=steps)
    client = FitClient(model, state, callbacks, data, planned, validation, validation_freq, checks_replicas)
    if options:
        arguments = {key: given[key] for key in ("batch_size", "shuffle", "class_weight", "steps_per_epoch")}
        arguments |= {"epochs": epochs, "validates": bool(validation), "validation_steps": validation_steps}
        arguments |= {"validation_split": validation_split, "validation_freq": validation_freq}
        parts = {"inputs": x, "labels": y, "sample weights": sample_weight}
        if validation:
            parts |= {"validation inputs": validation["x"], "validation labels": validation["y"]}
        shared = bool(state) and not is_sharded
        client.identity = FitIdentity(model, arguments, callbacks.callbacks, parts, shared=shared)
    with fitting(client, options) as loop:
        loop.train()
    return model.history


@contextmanager
def fitting(client: FitClient, options: RunOptions | None) -> Iterator[Loop]:
    """Begin the fit, or resume it, and end it once the block has driven the loop."""
    job, run, finished = jobs.current(), None, finished_fits()
    job.everywhere(_log_to_the_console)
    with ExitStack() as stack:
        stack.callback(client.close)
        if options:
            # Scripts often give the other ranks a throwaway path, where their state would be lost.
            given = options.folder
            key = given if cloud.is_remote(given) else os.path.realpath(os.path.expanduser(given))
            folder, key = job.script_world.broadcast((given, key))
            options = replace(options, folder=folder, restart=options.restart and key not in finished)
            done = finished.setdefault(key, FinishedFits())
            superseded = done.superseded(_weights_of(client.model), max(options.keep, 2))
            number, first_step = len(done.weights) + 1, done.position.step
            options = replace(options, fit=number, first_step=first_step, superseded=superseded)
            listener = script_listener(job.world) if options.writes_files else Listener()
            run = stack.enter_context(Run(job.script_world, options, listener, _open_checkpoints))
            client.position = replace(done.position, score=None, best_score=None)
            client.earlier_outcomes = done.outcomes
            started = _begin(client, run)
        else:
            client.begin(None)
        yield (loop := Loop(client, run))
        if not loop.interrupted:
            client.end()
        if run and started:
            run.finish(client, interrupted=loop.interrupted)
        if run and loop.interrupted:
            log.info(
                "Interrupted. Saved step %d in %s; run again to resume.", client.steps_taken, run.folder.path
            )
            raise SystemExit(EXIT_INTERRUPTED)
        if run:
            finished[key] = FinishedFits(
                [*done.weights, _weights_of(client.model)],
                client.position,
                [*done.outcomes, client.outcome()],
            )


def _log_to_the_console() -> None:
    logs.to_console(jobs.rank())


def _begin(client: FitClient, run: Run) -> bool:
    """Return whether the run's files are being written. A rerun that passes through a fit writes none."""
    job, folder, number = jobs.current(), run.folder, run.options.fit
    world, planned = job.script_world, client.planned
    with world.raise_together():
        probes.check(probes.SCRIPT_PROBES)
    if not run.found and number > 1 and planned.start:
        first = world.on_chief(Store(folder.checkpoints).last)
        run.found = first if first and migrate.reaches_into_fit(first.info, planned.start) else None
    if run.found and "fit" not in run.found.info:
        raise run.refusal(["it is a run of the hvdtrain command"])
    info = run.found.info if run.found else {}
    stored = info.get("fit")
    finished = bool(stored and (client.progress.is_still_stopped(stored) or stored["epoch"] >= planned.stop))
    begun = stored["epoch"] + bool(info["position"]["consumed"]) if stored else 0
    if info.get("identity") and planned and begun > planned.stop:
        raise run.refusal([f"epochs is now {planned.stop}, and the stored fit has trained for longer"])
    is_last = run.options.restart or not world.on_chief(folder.checkpoints_of(number + 1).exists)
    if planned and not (finished or is_last):
        raise run.refusal([f"fit {number} would now train on, and other fits came after it"])
    client.begin(run, finished)
    if stored:
        which = f" of fit {number}" if number > 1 or not is_last else ""
        verb = "Finished at" if finished else "Resuming from"
        log.info("%s step %d%s in %s.", verb, client.steps_taken, which, run.options.folder)

    def is_recorded() -> bool:
        return folder.is_ours() and folder.read_summary().get("status") in ("complete", "stopped")

    if finished and (not is_last or not run.options.writes_files or world.on_chief(is_recorded)):
        return False
    config: dict[str, Any] = {"devices": job.everywhere(_devices, job), "command": ["python", *sys.argv]}
    config |= {"seed": job.script.seed} if job.script else {}
    run.start(client, None, script=True, fit_number=number, **config)
    if run.options.writes_files:
        job.everywhere(logs.to_file, job.world, folder.logs.absolute())
    return True


def _devices(job: Job) -> list[str]:
    return job.world.allgather(job.devices.label)


def _open_checkpoints(world: World, folder: Path, **options: Any) -> Any:
    job = jobs.current()
    return (
        CheckpointsWithWorkers(job, folder, **options)
        if job.workers
        else Checkpoints(world, folder, **options)
    )
