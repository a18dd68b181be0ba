"""Tells whether a rerun of a `fit` would go on with the stored one, in its settings, data and code."""

import contextlib
import hashlib
import inspect
import io
import math
import sys
import zlib
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hvdtrain import job as jobs
from hvdtrain.keras_client.batches import tensors_in
from hvdtrain.keras_client.first_step import FirstStep
from hvdtrain.keras_client.step_digest import digests_differ
from hvdtrain.patches import compat, pipelines
from hvdtrain.patches.keras_classes import classes
from hvdtrain.trainer import identity
from hvdtrain.updates.optimizer import optimizers_of

_SCHEDULED_EPOCHS, _MOST_VALUES = 64, 1 << 22
#: Labels that hold these words follow the number of ranks in many scripts, or the number of epochs.
_BY_RANKS = ("learning_rate", "batch_size", "steps", "boundaries")
_BY_EPOCHS = ("steps", "boundaries", "scheduled")


class FitIdentity:
    """Only rank 0's identity is stored and compared. `stored` goes into each checkpoint."""

    def __init__(
        self,
        model: keras.Model,
        arguments: dict[str, Any],
        callbacks: list[Any],
        data: dict[str, Any],
        *,
        shared: bool,
    ) -> None:
        """`shared` says that all ranks pass the same `data`."""
        self._model, self._shared, self._job = model, shared, jobs.current()
        self._world = self._job.world
        self.settings = _settings(model, arguments, callbacks)
        arrays = {name: each for name, each in data.items() if _are_arrays(each)}
        self._streams = "inputs" not in arrays
        inputs = data["inputs"]
        self._may_be_random = not isinstance(inputs, tf.data.Dataset) or pipelines.may_be_random(inputs)
        self.stored: dict[str, Any] = {
            "script": _script_digest(),
            "seed": compat.global_seed(),
            "epochs": arguments["epochs"],
            "described": self.settings | identity.of_model(model),
            "data": {name: _summaries(each) for name, each in arrays.items()} if self._world.is_chief else {},
        }
        self.has_seen_a_batch = False

    def see(self, first: FirstStep) -> None:
        """Take note of the fit's first batch."""
        self.has_seen_a_batch, batch = True, first.batch
        if self._streams:
            inputs, *rest = batch if isinstance(batch, tuple) else (batch,)
            self.stored["data"]["inputs"] = _summaries(inputs)
            self.stored["data"] |= {"labels": _summaries(rest)} if rest else {}
        self.stored["step"] = first.digest()
        self.stored["shapes"] = str([each.shape[1:] for each in tensors_in(batch)])

    def differences(self, info: dict[str, Any], *, is_first_fit: bool) -> list[str]:
        """Collective. A checkpoint from before identities has nothing to compare."""
        if not (earlier := info.get("identity")):
            return []
        return self._job.script_world.on_chief(
            lambda: self._compare(earlier, info["world_size"], is_first_fit)
        )

    def _compare(self, earlier: dict[str, Any], ranks: int, is_first_fit: bool) -> list[str]:
        now, resized = self.stored, ranks != self._world.size
        edited = earlier["script"] != now["script"]
        seeded = now["seed"] is not None and now["seed"] == earlier["seed"]
        excused: tuple[str, ...] = _BY_RANKS if resized and not (self._shared and edited) else ()
        excused += _BY_EPOCHS if now["epochs"] > earlier["epochs"] else ()
        compared = {
            k: v
            for k, v in earlier["described"].items()
            if k.startswith("layer")
            or not any(word in k for word in excused)
            or (k == "steps_per_epoch" and not resized)
        }
        found = identity.differences(compared, now["described"])
        if edited and earlier["seed"] != now["seed"]:  # An unchanged script may take its seed from the clock.
            found.append(f"the seed was {earlier['seed']}, and is now {now['seed']}")
        # Ranks that shared their batches have shown that the labels are the same in every process.
        verified = self._shared and ranks > 1 and not self._job.script
        for name in earlier["data"].keys() & now["data"].keys() if self._shared or not resized else ():
            is_labels = "labels" in name or (name == "inputs" and "labels" not in now["data"])
            if self._streams and name in ("inputs", "labels"):
                repeats = (seeded and not self._may_be_random) or (
                    is_labels and (verified or (seeded and edited))
                )
                exact = repeats and is_first_fit and not resized
            else:
                exact = edited or seeded or (verified and is_labels)
            if not _alike(earlier["data"][name], now["data"][name], exact=exact):
                found.append(f"the data have changed: the {name} are not those of the stored run")
        # An unchanged script's step may depend on the ranks, or on what its callbacks have done in Python.
        probed = edited or (is_first_fit and not resized)
        probed &= earlier.get("shapes") == now.get("shapes")  # Texts may be padded to other lengths.
        if (
            not found
            and probed
            and digests_differ(earlier.get("step"), now.get("step"), seeded=seeded or edited)
        ):
            found.append("the code has changed: the model, the loss or the step computes something else")
        return found


def _settings(model: keras.Model, arguments: dict[str, Any], callbacks: list[Any]) -> dict[str, Any]:
    described: dict[str, Any] = {}
    for name, value in arguments.items():
        if name != "epochs":
            described |= identity.of_object(name, sorted(value.items()) if isinstance(value, dict) else value)
    for name in ("loss", "loss_weights", "metrics", "weighted_metrics"):
        described |= identity.of_object(f"the {name}", value := compat.compiled_with(model).get(name))
        described[f"the count of {name}"] = sum(each is not None for each in keras.tree.flatten(value))
    for name, optimizer in optimizers_of(model).items():
        if not name.startswith("adopted"):
            described |= identity.of_object(f"the {name}", optimizer)
    schedulers = [each for each in callbacks if isinstance(each, classes("callbacks.LearningRateScheduler"))]
    described["the count of LearningRateScheduler callbacks"] = len(schedulers)
    for scheduler in schedulers[:1]:
        with contextlib.suppress(Exception), contextlib.redirect_stdout(io.StringIO()):
            takes_rate = len(inspect.signature(scheduler.schedule).parameters) > 1
            if not hasattr(scheduler.schedule, "__self__") and inspect.isfunction(scheduler.schedule):
                for epoch in range(min(arguments["epochs"], _SCHEDULED_EPOCHS)):
                    rate = scheduler.schedule(epoch, 1.0) if takes_rate else scheduler.schedule(epoch)
                    described[f"the scheduled learning_rate of epoch {epoch + 1}"] = float(rate)
    return described


def _script_digest() -> str:
    script = Path(getattr(sys.modules["__main__"], "__file__", None) or "")
    source = script.read_bytes() if script.is_file() else b""
    return hashlib.sha256(source + repr(sys.argv[1:]).encode()).hexdigest()[:12]


def _are_arrays(data: Any) -> bool:
    return data is not None and all(hasattr(each, "__array__") for each in keras.tree.flatten(data))


def _summaries(data: Any) -> list[list[float]]:
    """For each array: its rows, mean and deviation, and a mean that depends on the order."""
    summaries: list[Any] = []
    present = [each for each in keras.tree.flatten(data) if each is not None]
    for part in tf.nest.flatten(present, expand_composites=True):
        shape = np.shape(part)
        stride = max(1, math.prod(shape) // _MOST_VALUES)
        values = np.asarray(part[::stride] if shape else part).ravel()
        if values.dtype.kind in "OSU":
            values = np.array([zlib.crc32(repr(each).encode()) / 2**32 for each in values])
        values = values.astype(np.float64) if values.size else np.zeros(1)
        values = np.nan_to_num(values, nan=-7.0, posinf=7.0, neginf=-7.0)
        ordered = np.mean(values * np.cos(np.arange(values.size)))
        summaries.append([shape[0] if shape else 1, values.mean(), values.std(), ordered])
    return summaries


def _alike(earlier: list[list[float]], now: list[list[float]], *, exact: bool) -> bool:
    """Unless they must be `exact`, whether they could be two random draws from one source."""
    if len(earlier) != len(now):
        return False
    for (rows, *first), (rows_now, *second) in zip(earlier, now, strict=True):
        deviation = max(first[1], second[1])
        rounding = 1e-6 * (abs(first[0]) + deviation)
        if exact and (rows != rows_now or not np.allclose(first, second, 0, rounding)):
            return False
        # A few rows may well all have one label.
        fewest, gap = min(rows, rows_now), abs(first[0] - second[0])
        if fewest >= 8 and deviation and gap > 8 * deviation / math.sqrt(fewest) + rounding:
            return False
    return True
