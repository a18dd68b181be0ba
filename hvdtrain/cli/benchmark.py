"""`hvdtrain benchmark --model NAME`."""

import logging
import statistics
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hvdtrain import cluster
from hvdtrain.checkpoint.files import check_writable, write_json
from hvdtrain.cli.aliases import translate
from hvdtrain.cli.parser import Parser, given, options_from
from hvdtrain.cli.ranks import on_all_ranks
from hvdtrain.parallel.tensorflow.devices import load_tensorflow
from hvdtrain.recipe_client.defaults import resolve
from hvdtrain.recipe_client.recipe import Recipe
from hvdtrain.recipes import load_recipe
from hvdtrain.trainer import values
from hvdtrain.trainer.settings import STRATEGY_OPTIONS, Settings, setting, switch

log = logging.getLogger(__name__)

#: The training flags that affect a step's speed.
_SHARED = (
    *("data_dir", "dataset", "config_dir", "num_classes", "val_split", "image_size"),
    *("depth", "dropout", "precision", "xla", "sync_batch_norm"),
    *("batch_size", "global_batch_size", "accumulate", "balance", "optimizer", "learning_rate", "momentum"),
    *("weight_decay", "seed", "deterministic"),
    *("compression", "quantization_bits", "engine", "strategy", *STRATEGY_OPTIONS, "stall_timeout"),
    *("output_dir", "timeline", "profile"),
)
#: A recipe's own learning rate can diverge when one batch is repeated. The steps would then be skipped for
#: their non-finite gradients, and would seem faster than they are.
_HIGHEST_RATE = 0.005
#: An epoch size so large that no batch is cut short by the end of an epoch.
_ENDLESS = 2**40


@dataclass(frozen=True, kw_only=True)
class BenchmarkOptions:
    model: str = setting("resnet", str, "NAME", "a recipe's name, or MODULE:RECIPE", section="benchmark")
    num_batches: int = setting(100, values.integer(1), "N", "the number of steps to time")
    num_warmup_batches: int = setting(10, values.integer(0), "N", "the number of untimed steps to run first")
    display_every: int = setting(10, values.integer(1), "N", "print the speed every N steps")
    forward_only: bool = switch("time inference only")
    json: str | None = setting(None, values.path, "FILE", "write the result as JSON")


def main(argv: list[str]) -> int:
    return on_all_ranks(lambda: _parse(argv), _benchmark)


def _parse(argv: list[str]) -> tuple[BenchmarkOptions, Recipe, Settings]:
    description = "Time a model's training step, on synthetic data unless you name some."
    parser = Parser(prog="hvdtrain benchmark", usage="%(prog)s [flags]", description=description)
    parser.add_options(BenchmarkOptions)
    parser.add_named(*_SHARED)
    flags = parser.parse_args(translate("benchmark", argv))
    options = options_from(flags, BenchmarkOptions)
    return options, (recipe := load_recipe(options.model)), _settings(recipe, given(flags, _SHARED))


def _settings(recipe: Recipe, chosen: dict[str, Any]) -> Settings:
    if not chosen.keys() & {"data_dir", "dataset"}:
        chosen["dataset"] = "synthetic"
    if chosen.get("dataset") == "synthetic":
        chosen.setdefault("num_classes", 1000 if recipe.defaults.get("image_size", 0) > 64 else 10)
    settings = resolve(recipe, {"output_dir": "runs/benchmark", **chosen})
    rate = chosen.get("learning_rate", min(settings.learning_rate, _HIGHEST_RATE))
    return replace(settings, epoch_size=_ENDLESS, learning_rate=rate, lr_scaling="none")


def _benchmark(world: cluster.World, options: BenchmarkOptions, recipe: Recipe, settings: Settings) -> int:
    from hvdtrain.recipe_client.plan import make_plan, require_same_settings
    from hvdtrain.reporting import benchmark_text as text
    from hvdtrain.reporting.timeline import Timeline

    require_same_settings(world, recipe, settings)
    world.require_same({"the benchmark's flags": replace(options, model="", json=None)})
    world.on_chief(lambda: check_writable({"--json": options.json, "--timeline": settings.timeline}))
    plan = make_plan(world, options.model, recipe, settings)
    devices = load_tensorflow(world, deterministic=settings.deterministic)
    import tensorflow as tf

    from hvdtrain.recipe_client.assembly import assemble
    from hvdtrain.recipe_client.benchmark import Benchmark

    step = assemble(world, devices, plan)
    about = {
        "tensorflow": tf.__version__,
        "model": recipe.name,
        "dataset": plan.dataset.format,
        "mode": "forward-only" if options.forward_only else "training",
        "world_size": world.size,
        "global_batch_size": plan.global_batch,
        "num_batches": options.num_batches,
        "devices": world.allgather(f"{world.host}/{devices.gpu or 'cpu'}"),
        "optimizer": settings.optimizer,
        "strategy": settings.strategy,
        "engine": step.replica.engine.name,
        "xla": step.plan.settings.xla,
        "compression": step.strategy.wire.name,
    }
    log.info(text.header(about))

    def show_row(times: list[float], loss: float) -> None:
        if world.is_chief and (len(times) in (1, steps) or len(times) % options.display_every == 0):
            log.info(text.row(times, plan.global_batch / world.size, loss))

    steps = options.num_batches
    benchmark = Benchmark(step, warmup=options.num_warmup_batches, steps=steps)
    measure = benchmark.forward_only if options.forward_only else benchmark.training
    timed = measure(lambda: log.info("Done warm up\nStep\tImg/sec\ttotal_loss"), show_row)
    limit = timed if world.size == 1 or options.forward_only else benchmark.without_exchange()
    exposed = statistics.fmean(world.allgather(timed.exposed_seconds))
    # With such an engine the host cannot see how long the device has waited, so compare the two timings.
    if not step.replica.engine.overlaps:
        exposed = max(timed.seconds - limit.seconds, 0.0)
    result = {
        **about,
        "images_per_second": plan.global_batch * steps / timed.seconds,
        "images_per_second_without_exchange": plan.global_batch * steps / limit.seconds,
        "efficiency": limit.seconds / timed.seconds,
        "step_seconds": timed.seconds / steps,
        "median_step_seconds": statistics.median(timed.steps),
        "exposed_communication_seconds": exposed / steps,
        "bytes_per_step": timed.bytes_sent // steps,
    }
    log.info(text.footer(result))

    def write_files() -> None:
        if options.json:
            write_json(Path(options.json), result)
        if settings.timeline:
            Timeline(Path(settings.timeline), world.hosts).traced(benchmark.spans)

    world.on_chief(write_files)
    return 0
