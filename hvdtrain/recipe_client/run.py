"""Runs a training command, from its settings to its exit status."""

import logging
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

from hvdtrain.checkpoint import RunFolder
from hvdtrain.checkpoint.files import check_writable
from hvdtrain.cluster import World
from hvdtrain.errors import EXIT_INTERRUPTED
from hvdtrain.parallel.tensorflow.devices import load_tensorflow
from hvdtrain.recipe_client import trust
from hvdtrain.recipe_client.plan import changes, differences, make_plan, require_same_settings
from hvdtrain.recipe_client.position import RecipePosition, stop_reason, total_steps
from hvdtrain.recipe_client.recipe import Recipe
from hvdtrain.reporting import logs
from hvdtrain.reporting.listeners import listener_for
from hvdtrain.trainer.loop import Loop
from hvdtrain.trainer.run import Run, RunOptions
from hvdtrain.trainer.settings import Settings, flag

log = logging.getLogger(__name__)


def train(world: World, reference: str, recipe: Recipe, settings: Settings) -> int:
    """Train, or resume, and return the exit status."""
    listener = listener_for(world, settings)
    require_same_settings(world, recipe, settings)
    world.on_chief(lambda: _check_paths(settings))
    options = RunOptions(
        folder=settings.output_dir,
        every=settings.checkpoint_every,
        keep=settings.keep_checkpoints,
        restart=settings.restart,
        is_script=False,
    )
    with Run(world, options, listener) as run:
        earlier = run.found.info if run.found else None
        if earlier and "fit" in earlier:
            raise run.refusal(["it is a script's run"])
        plan = make_plan(world, reference, recipe, settings, earlier)
        if earlier:
            may_change = ("--learning-rate", "--warmup-epochs")
            run.refuse_differences(
                differences(earlier, plan.describe()), lambda each: each.startswith(may_change)
            )
        source = world.on_chief(lambda: trust.digest_of(reference))
        position = RecipePosition.from_json(earlier["position"]) if earlier else RecipePosition()
        is_edited = (earlier or {}).get("identity", {}).get("source", source) != source
        if not is_edited and world.on_chief(lambda: _already_ended(run.folder, position, settings)):
            return 0

        devices = load_tensorflow(world, deterministic=settings.deterministic)
        from hvdtrain.recipe_client.assembly import assemble
        from hvdtrain.recipe_client.client import RecipeClient
        from hvdtrain.recipe_client.models import weight_shapes
        from hvdtrain.recipe_client.stepper import batches_from, step_inputs

        step = assemble(world, devices, plan, earlier)
        if earlier and earlier["weight_shapes"] != weight_shapes(step.model):
            sizes = f"{earlier['parameters']:,} parameters then, {step.model.count_params():,} now"
            raise run.refusal([f"the model's layers have changed ({sizes})"])
        batches = batches_from(step.plan, position, world.rank, world.size)
        with closing(step_inputs(step, position, batches)) as inputs:
            client = RecipeClient(step, position, inputs, listener)
            client.identity = world.broadcast(client.identity | {"source": source})
            if earlier:
                run.refuse_differences(
                    _edits(earlier.get("identity", {}), client.identity), lambda each: False
                )
            if is_edited and world.on_chief(lambda: _already_ended(run.folder, position, settings)):
                return 0
            world.on_chief(lambda: trust.remember(reference, source))
            run.start(
                client,
                total_steps(position, settings, plan.epoch_size, plan.global_batch),
                scaled_learning_rate=settings.learning_rate * plan.rate_scale,
                devices=world.allgather(devices.label),
                command=["hvdtrain", *sys.argv[1:]],
            )
            logs.to_file(world, Path(settings.log_dir or run.folder.logs))
            if earlier:
                log.info(
                    "resuming from step %d (epoch %d, after %d of its examples)",
                    *(position.step, position.epoch + 1, position.consumed),
                )
                for change in changes(earlier, client.describe()):
                    log.info("changed on resume: %s", change)
                step.load_state(run.restore(client))
            (loop := Loop(client, run)).train()
            listener.traced(client.tracer.finish())
        run.finish(client, interrupted=loop.evaluation_pending)
        return 0 if client.stop_reason() and not loop.evaluation_pending else EXIT_INTERRUPTED


def _edits(earlier: dict[str, Any], now: dict[str, Any]) -> list[str]:
    from hvdtrain.trainer import identity

    found = identity.differences(earlier.get("described", {}), now.get("described", {}))
    if not found and identity.probes_differ(earlier.get("probe"), now.get("probe")):
        return ["the recipe's code has changed: its model or its transforms give other values"]
    return found


def _check_paths(settings: Settings) -> None:
    check_writable({"--summary-csv": settings.summary_csv, "--timeline": settings.timeline})
    check_writable({"--log-dir": settings.log_dir}, folders=True)


def _already_ended(folder: RunFolder, position: RecipePosition, settings: Settings) -> bool:
    reason, summary = stop_reason(position, settings), folder.read_summary()
    recorded = summary.get("steps") == position.step and summary.get("status") in ("complete", "stopped")
    has_model = (folder.path / summary.get("model_file", folder.model.name)).exists()
    if not (reason and recorded and has_model and folder.is_ours() and position.scores):
        return False
    log.info(
        "%s is already finished, at step %d with %.2f%% validation accuracy. Nothing to do: "
        "a larger %s extends it, and --restart starts afresh.",
        *(folder.path, position.step, 100 * position.scores.val_accuracy, flag(reason)),
    )
    return True
