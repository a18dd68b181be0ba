"""A fit from its start to its end: it finds its place in the run folder, and begins or resumes there."""

import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras

from hvdtrain import job as jobs
from hvdtrain.checkpoint import Checkpoints, Store, migrate
from hvdtrain.cluster import World
from hvdtrain.errors import EXIT_INTERRUPTED
from hvdtrain.job import Job
from hvdtrain.keras_client.client import FitClient
from hvdtrain.keras_client.resume.ledger import Choice, Ledger, StartAgain, ledger_of
from hvdtrain.keras_client.worker_checkpoints import CheckpointsWithWorkers
from hvdtrain.patches import compat, probes
from hvdtrain.patches.weights import only_variables
from hvdtrain.reporting import logs
from hvdtrain.reporting.listeners import script_listener
from hvdtrain.trainer.loop import Loop
from hvdtrain.trainer.records import Listener
from hvdtrain.trainer.run import Run, RunOptions

log = logging.getLogger(__name__)


@contextmanager
def fitting(client: FitClient, options: RunOptions | None) -> Iterator[Loop]:
    """Begin the fit, or resume it, and end it once the block has driven the loop."""
    job, run, choice, ledger, is_writing = jobs.current(), None, None, None, False
    job.everywhere(_log_to_the_console)
    with ExitStack() as stack:
        stack.callback(client.close)
        if options:
            ledger = ledger_of(options.folder) if job.world.is_chief else None
            run, choice = _open(stack, client, options, ledger)
        if run and choice:
            is_writing = _begin(client, run, choice)
            if ledger:
                ledger.has_begun = True
        else:
            client.begin(None, choice)
        yield (loop := Loop(client, run))
        if loop.interrupted:
            client.progress.callbacks.wait_for_saves()
        else:
            client.end(has_diverged=loop.has_diverged)
        if run and is_writing:
            run.finish(client, interrupted=loop.interrupted, diverged=loop.has_diverged)
        if run and loop.interrupted:
            if ledger:
                ledger.take_back(run)
            saved = "Nothing more was saved" if loop.has_diverged else f"Saved step {client.steps_taken}"
            log.info("Interrupted. %s in %s; run again to resume.", saved, run.folder.path)
            raise SystemExit(EXIT_INTERRUPTED)


def _open(
    stack: ExitStack, client: FitClient, options: RunOptions, ledger: Ledger | None
) -> tuple[Run | None, Choice]:
    """Lock the folder, and find the fit's place there. One that must be trained again gets no `Run`."""
    job, choices = jobs.current(), list[Choice]()
    world = job.script_world
    # Scripts often give the other ranks a throwaway path, where their state would be lost.
    folder, restarts = world.broadcast(
        (options.folder, options.restart and not (ledger and ledger.has_begun))
    )

    def choose(run: Run) -> RunOptions:
        arguments = run, client.identity, _weights_of(client.model), client.planned
        choices.append(choice := world.on_chief(lambda: ledger.choose(*arguments)))  # type: ignore[union-attr]
        return replace(
            run.options, fit=choice.number, first_step=choice.start.step, superseded=choice.superseded
        )

    def note_the_end(kind: type[BaseException] | None, *error: object) -> None:
        if ledger and kind is not StartAgain:
            ledger.end_fit(
                client.position, client.outcome("error"), None if kind else _weights_of(client.model)
            )

    listener = script_listener(job.world) if options.writes_files else Listener()
    with ExitStack() as held:
        options = replace(options, folder=folder, restart=restarts)
        run = held.enter_context(Run(world, options, listener, _open_checkpoints, choose))
        stack.push(note_the_end)
        if ledger:
            for path in client.progress.callbacks.log_files:
                ledger.files.ignore(path)
        if choices[0].is_dropped:
            log.info("Training fit %d again, as %s has not kept its weights.", choices[0].number, folder)
            return None, choices[0]
        client.progress.files = ledger.files if ledger else None
        stack.push(held.pop_all())
    return run, choices[0]


def _begin(client: FitClient, run: Run, choice: Choice) -> bool:
    """Return whether the run's files are being written. A rerun that passes through a fit writes none."""
    job, folder, number = jobs.current(), run.folder, choice.number
    world, planned = job.script_world, client.planned
    with world.raise_together():
        probes.check(probes.SCRIPT_PROBES)
    if not run.found and number > 1 and planned.start:
        first = world.on_chief(Store(folder.checkpoints).last)
        run.found = first if first and migrate.is_past_fit_start(first.info, planned.start) else None
    stored = run.found.info["fit"] if run.found else None
    finished = bool(stored and (client.progress.is_still_stopped(stored) or stored["epoch"] >= planned.stop))
    if stored and stored["stopped"] and planned and not (finished or choice.is_last):
        raise run.refusal([f"fit {number} would now train on, and other fits came after it"])
    if run.found and (step := run.found.info.get("diverged")):
        for change in choice.accepted:
            log.info("the run diverged at step %d, so it may resume although %s", step, change)
    client.begin(run, choice, finished=finished)
    if stored:
        which = f" of fit {number}" if number > 1 or not choice.is_last else ""
        verb = "Finished at" if finished else "Resuming from"
        log.info("%s step %d%s in %s.", verb, client.steps_taken, which, run.options.folder)

    def is_recorded() -> bool:
        return folder.is_ours() and folder.read_summary().get("status") in ("complete", "stopped")

    if finished and (not choice.is_last or not run.options.writes_files or world.on_chief(is_recorded)):
        return False
    config: dict[str, Any] = {"devices": job.everywhere(_devices, job), "command": ["python", *sys.argv]}
    config |= {"seed": job.script.seed} if job.script else {}
    run.start(client, None, script=True, fit_number=number, **config)
    if run.options.writes_files:
        job.everywhere(logs.to_file, job.world, folder.logs.absolute(), True)
    return True


def _weights_of(model: keras.Model) -> frozenset[str]:
    return frozenset(map(compat.variable_id, only_variables(model.weights)))


def _log_to_the_console() -> None:
    logs.to_console(jobs.rank())


def _devices(job: Job) -> list[str]:
    return job.world.allgather(job.devices.label)


def _open_checkpoints(world: World, folder: Path, **options: Any) -> Any:
    job = jobs.current()
    return (
        CheckpointsWithWorkers(job, folder, **options)
        if job.workers
        else Checkpoints(world, folder, **options)
    )
