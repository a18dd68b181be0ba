"""What config.json and the checkpoints say of a `fit`."""

import math
import sys
from pathlib import Path
from typing import Any

import keras

from hvdtrain import job as jobs
from hvdtrain.exchange.formats import FP32, WireFormat
from hvdtrain.keras_client.state import ModelState, summaries_by_folder
from hvdtrain.parallel import balance
from hvdtrain.patches.weights import only_variables
from hvdtrain.updates.optimizer import exchanges_of, innermost

_SHARED = ("work", "round_trips", "unshared_ops")


def describe_fit(
    model: keras.Model, state: ModelState, epochs: int, batch: int | None, hyperparameters: dict[str, Any]
) -> dict[str, Any]:
    job, options, wire = jobs.current(), state.options, wire_of(model).name
    settings = dict(state.strategy or {})
    settings["strategy"] = settings.pop("name", "allreduce")
    settings |= {"compression": wire if options.wire else "auto", "epochs": epochs}
    settings |= {"sync_batch_norm": state.syncs_batch_norm, "scale_up": options.scale_up}
    settings["optimizer"] = model.optimizer and type(innermost(model.optimizer)).__name__
    summaries = summaries_by_folder()[options.run.folder] if options.run else state.summaries
    return {
        "recipe": Path(sys.argv[0]).name,
        "settings": settings,
        "world_size": job.world.size,
        "engine": job.replica.engine.name,
        "compression": wire,
        "optimizer": settings["optimizer"],
        "global_batch_size": batch,
        "parameters": sum(math.prod(n or 0 for n in each.shape) for each in only_variables(model.weights)),
        "hyperparameters": {name.removeprefix("the "): value for name, value in hyperparameters.items()},
        "shared": [{name: getattr(each, name) for name in _SHARED} for each in summaries],
        "balance": balance.record(job.world, state.slices),
    }


def wire_of(model: keras.Model) -> WireFormat:
    """Return the wire format with the fewest bits among the model's optimizers."""
    wires = [each.reducer.wire for each in exchanges_of(model) if jobs.is_distributed()]
    return min(wires, key=lambda wire: wire.bits, default=FP32)
