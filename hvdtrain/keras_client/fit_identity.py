"""Tells whether a rerun of a `fit` would go on with the stored one, in its settings, data and code."""

import contextlib
import hashlib
import inspect
import io
import math
import sys
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hvdtrain.horovod_api import session as sessions
from hvdtrain.horovod_api.fit_callbacks import optimizers_of
from hvdtrain.keras_client import fit_state, slices
from hvdtrain.keras_client.replicas import bare_variables
from hvdtrain.keras_client.ways import known
from hvdtrain.keras_client.ways.trial import Trial
from hvdtrain.parallel.share import Rows
from hvdtrain.parallel.tensorflow import compat, pipelines
from hvdtrain.trainer import identity

_PROBE_ROWS, _SCHEDULED_EPOCHS, _MOST_VALUES = 4, 64, 1 << 22
#: Labels that hold these words follow the number of ranks in many scripts, or the number of epochs.
_BY_RANKS = ("learning_rate", "batch_size", "steps", "boundaries")
_BY_EPOCHS = ("steps", "boundaries", "scheduled")


class FitIdentity:
    """Rank 0's counts. `stored` goes into each checkpoint."""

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
        self._model, self._shared, self._world = model, shared, sessions.current().world
        self.settings = _settings(model, arguments, callbacks)
        arrays = {name: each for name, each in data.items() if _are_arrays(each)}
        self._streams = "inputs" not in arrays
        self._may_be_random = not isinstance(data["inputs"], tf.data.Dataset) or pipelines.may_be_random(
            data["inputs"]
        )
        self.stored: dict[str, Any] = {
            "script": _script_digest(),
            "seed": compat.global_seed(),
            "epochs": arguments["epochs"],
            "described": self.settings | identity.of_model(model),
            "data": {name: _summaries(each) for name, each in arrays.items()} if self._world.is_chief else {},
        }
        self.has_seen_a_batch = False

    def see(self, batch: Any) -> None:
        """Take note of the fit's first batch."""
        self.has_seen_a_batch, batch = True, slices.as_tensors(batch)
        if self._streams:
            inputs, *rest = batch if isinstance(batch, tuple) else (batch,)
            self.stored["data"] |= {"inputs": _summaries(inputs)} | (
                {"labels": _summaries(rest)} if rest else {}
            )
        self.stored["probe"] = _probe(self._model, batch)
        self.stored["shapes"] = str([each.shape[1:] for each in slices.tensors_in(batch)])

    def differences(self, info: dict[str, Any], *, is_first_fit: bool) -> list[str]:
        """Collective. A checkpoint from before identities has nothing to compare."""
        earlier = info.get("identity")
        return (
            self._world.on_chief(lambda: self._compare(earlier, info["world_size"], is_first_fit))
            if earlier
            else []
        )

    def _compare(self, earlier: dict[str, Any], ranks: int, is_first_fit: bool) -> list[str]:
        now, resized = self.stored, ranks != self._world.size
        edited, seeded = (
            earlier["script"] != now["script"],
            now["seed"] is not None and now["seed"] == earlier["seed"],
        )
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
        verified = self._shared and ranks > 1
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
        tolerance = (
            5e-2 if any("16" in each.compute_dtype for each in compat.layers_of(self._model)) else 5e-3
        )
        # An unchanged script's step may depend on the ranks, or on what its callbacks have done in Python.
        probed = edited or (is_first_fit and not (resized or self._model.run_eagerly))
        probed &= earlier.get("shapes") == now.get("shapes")  # Texts may be padded to other lengths.
        if not found and probed and identity.probes_differ(earlier.get("probe"), now.get("probe"), tolerance):
            found.append("the code has changed: the model, the loss or the step gives other values")
        return found


def _settings(model: keras.Model, arguments: dict[str, Any], callbacks: list[Any]) -> dict[str, Any]:
    described = {
        k: v
        for name, value in arguments.items()
        if name != "epochs"
        for k, v in identity.of_object(
            name, value if not isinstance(value, dict) else sorted(value.items())
        ).items()
    }
    for name in ("loss", "loss_weights", "metrics", "weighted_metrics"):
        described |= identity.of_object(f"the {name}", value := compat.compiled_with(model).get(name))
        described[f"the count of {name}"] = len(
            [each for each in keras.tree.flatten(value) if each is not None]
        )
    for name, optimizer in optimizers_of(model).items():
        if not name.startswith("adopted"):
            described |= identity.of_object(f"the {name}", optimizer)
    schedulers = [each for each in callbacks if isinstance(each, keras.callbacks.LearningRateScheduler)]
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
    return hashlib.sha256(
        (script.read_bytes() if script.is_file() else b"") + repr(sys.argv[1:]).encode()
    ).hexdigest()[:12]


def _are_arrays(data: Any) -> bool:
    return data is not None and all(hasattr(each, "__array__") for each in keras.tree.flatten(data))


def _summaries(data: Any) -> list[list[float]]:
    """For each array: its rows, mean and deviation, and a mean that depends on the order."""
    summaries: list[Any] = []
    for part in tf.nest.flatten(
        [each for each in keras.tree.flatten(data) if each is not None], expand_composites=True
    ):
        shape = np.shape(part)
        stride = max(1, math.prod(shape) // _MOST_VALUES)
        values = np.asarray(part[::stride] if shape else part).ravel()
        if values.dtype.kind in "OSU":
            values = np.array([zlib.crc32(repr(each).encode()) / 2**32 for each in values])
        values = (
            np.nan_to_num(np.append(values.astype(np.float64), []), nan=-7.0, posinf=7.0, neginf=-7.0)
            if values.size
            else np.zeros(1)
        )
        summaries.append(
            [
                shape[0] if shape else 1,
                values.mean(),
                values.std(),
                np.mean(values * np.cos(np.arange(values.size))),
            ]
        )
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
        if (
            min(rows, rows_now) >= 8
            and deviation
            and abs(first[0] - second[0]) > 8 * deviation / math.sqrt(min(rows, rows_now)) + rounding
        ):
            return False
    return True


def _probe(model: keras.Model, batch: Any) -> list[float] | None:
    """What the step gives for fixed rows and fixed weights, which shows edits that no config does."""
    if known.has_stock_objective(model, "train") and known.goes_row_by_row(model):
        return None
    total = int(slices.rows_in(batch))
    for rows in dict.fromkeys([min(total, _PROBE_ROWS) if slices.has_rows(batch) else total, total]):
        with contextlib.suppress(Exception):
            few = slices.cut(batch, Rows(0, rows, total)) if rows < total else batch
            if not all(layer.built for layer in compat.layers_of(model)):
                Trial(Rows(0, rows, rows)).run(model, partial(model.train_step, few), builds=True)
            first, second = (_run_probe(model, tf.nest.map_structure(_stand_in, few), rows) for _ in range(2))
            return None if identity.probes_differ(first, second, 1e-4) else first
    return None


def _run_probe(model: keras.Model, batch: Any, rows: int) -> list[float] | None:
    floats = [
        each for each in (*model.weights, *bare_variables(model)) if tf.as_dtype(each.dtype).is_floating
    ]
    foreign: set[str] = set()

    def note(read: Callable, variable: tf.Variable) -> None:
        foreign.add(compat.variable_id(variable))
        read(variable)

    def step() -> Any:
        for weight, value in zip(floats, identity.stand_in_weights(floats), strict=True):
            weight.assign(tf.cast(value, weight.dtype))
        for optimizer in optimizers_of(
            model
        ).values():  # A restore has moved their counts and loss scales on.
            for scalar in (each for each in optimizer.variables if not each.shape):
                scalar.assign(tf.ones_like(scalar))
        model.reset_metrics()
        with compat.patched(compat.VARIABLE_READS, note):
            return model.train_step(batch)

    trial = Trial(Rows(0, rows, rows), fixes_draws=True).run(model, step)
    # A variable outside the model, such as a loss's weight that a callback anneals, may be anywhere by now.
    if foreign - set(map(compat.variable_id, fit_state.named_variables(model).values())):
        return None
    norm = math.hypot(
        *(float(tf.norm(tf.cast(tf.convert_to_tensor(g), tf.float32))) for *_, g in trial.updates)
    )
    losses = [value for name, value in sorted(compat.plain_logs(trial.result).items()) if "loss" in name]
    return [norm, *(float(np.sum(each)) for each in losses)]


def _stand_in(part: Any) -> Any:
    """Rows that hold nothing of the user's data, whose first batch may differ from run to run."""
    if not tf.is_tensor(part):
        return part
    shape = tuple(tf.convert_to_tensor(part).shape)
    values = np.random.default_rng(0).random(shape)
    return (
        tf.fill(shape, "a")
        if part.dtype == tf.string
        else tf.cast(values if part.dtype.is_floating else values < 0.7, part.dtype)
    )
