"""What decides a fit's result: its graph, first weights, data, arguments and callbacks."""

import contextlib
import inspect
import io
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hvdtrain import job as jobs
from hvdtrain.keras_client import summaries
from hvdtrain.keras_client.batches import tensors_in
from hvdtrain.keras_client.data_read import are_arrays
from hvdtrain.keras_client.resume import callback_settings, place
from hvdtrain.keras_client.resume.first_step import FirstStep
from hvdtrain.keras_client.resume.step_digest import digests_differ
from hvdtrain.patches import compat, fit_internals, pipelines
from hvdtrain.patches.keras_classes import classes
from hvdtrain.patches.weights import only_variables
from hvdtrain.trainer import identity
from hvdtrain.updates.optimizer import optimizers_of

WEIGHTS_DIFFER = "the model starts from other weights"

_SCHEDULED_EPOCHS = 64
#: A seed below this was typed or counted, and does not come from the clock.
_SMALL_SEED = 100_000
#: Another processor, or a GPU, draws first weights that differ by less than this relative error.
_WEIGHT_ROUNDING = 1e-4
#: Labels that hold these words follow the number of ranks in many scripts, or the number of epochs.
_BY_RANKS = ("learning_rate", "batch_size", "steps", "boundaries", " of callback")
_BY_EPOCHS = ("steps", "boundaries", "scheduled", " of callback")

Info = dict[str, Any]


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
        self._shared, self._job, inputs = shared, jobs.current(), data["inputs"]
        self.settings = _settings(model, arguments, callbacks)
        self._streams = not are_arrays(inputs)
        self._may_be_random = not isinstance(inputs, tf.data.Dataset) or pipelines.may_be_random(inputs)
        self.has_seen_a_batch = False
        self.stored: dict[str, Any] = {"data": {}}
        if self._job.world.is_chief:
            steering, details = callback_settings.steering(callbacks)
            self.stored = {
                "script": place.script_digest(),
                "modules": place.module_digests(),
                "place": place.current_place(),
                "seed": compat.global_seed(),
                "epochs": arguments["epochs"],
                "described": self.settings | identity.of_model(model) | steering,
                "details": details,
                "stoppers": callback_settings.stopping_rules(callbacks),
                "weights": [summaries.of_arrays(each.numpy())[0] for each in _first_weights(model)],
                "initializers": _seeds_of_initializers(model),
                "data": _of_data(data),
            }

    def see(self, first: FirstStep) -> None:
        """Take note of the fit's first batch."""
        self.has_seen_a_batch, batch = True, first.batch
        if self._streams:
            inputs, *rest = batch if isinstance(batch, tuple) else (batch,)
            self.stored["data"]["inputs"] = summaries.of_arrays(inputs)
            self.stored["data"] |= {"labels": summaries.of_arrays(rest)} if rest else {}
        self.stored["step"] = first.digest()
        self.stored["shapes"] = str([each.shape[1:] for each in tensors_in(batch)])

    def is_edited(self, info: Info) -> bool:
        """Whether the script, its own modules or its arguments have changed since a checkpoint."""
        earlier, modules = info["identity"], self.stored["modules"]
        are_edited = any(modules.get(name, each) != each for name, each in earlier["modules"].items())
        return are_edited or earlier["script"] != self.stored["script"]

    def is_seeded_like(self, info: Info) -> bool:
        return self.stored["seed"] is not None and self.stored["seed"] == info["identity"]["seed"]

    def is_in_place(self, info: Info) -> bool:
        """Whether the fit is called in the same round of the same loops. An edit may have moved the lines."""
        earlier, now = info["identity"]["place"], self.stored["place"]
        return not earlier or earlier == now or (self.is_edited(info) and earlier["loops"] == now["loops"])

    def starts_like(self, info: Info) -> bool:
        """Whether the stored fit began with these very weights, or drew them at its first step."""
        earlier = info.get("identity") or {}
        if earlier.get("weights") is None or earlier["initializers"] != self.stored["initializers"]:
            return False
        return summaries.are_alike(earlier["weights"], self.stored["weights"], exactly=True)

    def take_the_start_of(self, info: Info) -> None:
        """This fit goes on with the stored one, although its model now has other weights."""
        self.stored |= {key: info["identity"][key] for key in ("weights", "initializers")}

    def differences(self, info: Info, *, is_first_fit: bool) -> list[str]:
        """Call this on rank 0. Until the first batch has been seen, it leaves out what only that shows."""
        earlier, now = info["identity"], self.stored
        resized, edited = info["world_size"] != self._job.world.size, self.is_edited(info)
        found = self._other_settings(info, resized=resized, edited=edited)
        if earlier["seed"] != now["seed"] and self._is_another_seed_meant(earlier["seed"], edited=edited):
            found.append(f"the seed was {earlier['seed']}, and is now {now['seed']}")
        if self._shared or not resized:
            found += self._other_data(info, resized=resized, edited=edited, is_first_fit=is_first_fit)
            found += [] if found or self._has_the_first_weights(info) else [WEIGHTS_DIFFER]
        # An unchanged script's step may depend on the ranks, or on what its callbacks have done in Python.
        probed = edited or (is_first_fit and not resized)
        probed &= earlier.get("shapes") == now.get("shapes")  # Texts may be padded to other lengths.
        seeded = edited or self.is_seeded_like(info)
        if not found and probed and digests_differ(earlier.get("step"), now.get("step"), seeded=seeded):
            found.append("the code has changed: the model, the loss or the step computes something else")
        return found

    def _is_another_seed_meant(self, earlier: int | None, *, edited: bool) -> bool:
        """An unchanged script may take its seed from the clock, or under `distribute` from anywhere."""
        are_small = all(each is not None and each < _SMALL_SEED for each in (earlier, self.stored["seed"]))
        return (edited or (are_small and bool(self._job.script))) and not self._job_has_chosen_the_seed()

    def _job_has_chosen_the_seed(self) -> bool:
        return bool(self._job.script) and self._job.script.seed == self.stored["seed"]  # type: ignore[union-attr]

    def _other_settings(self, info: Info, *, resized: bool, edited: bool) -> list[str]:
        earlier, now = info["identity"], self.stored
        excused: tuple[str, ...] = _BY_RANKS if resized and not (self._shared and edited) else ()
        excused += _BY_EPOCHS if now["epochs"] > earlier["epochs"] else ()
        compared = {
            label: value
            for label, value in (earlier["described"] | (earlier["details"] if edited else {})).items()
            if label.startswith("layer")
            or not any(word in label for word in excused)
            or (label == "steps_per_epoch" and not resized)
        }
        found = identity.differences(compared, now["described"] | now["details"])
        if earlier["stoppers"] is not None:
            names = callback_settings.would_have_stopped_sooner(earlier["stoppers"], now["stoppers"])
            # A fit that a script's own rule has stopped goes on once that rule is changed.
            names = [each for each in names if each == "EarlyStopping" or not info["fit"]["stopped"]]
            found += [f"the callback {name} is new, or may stop the fit sooner" for name in names]
        return found

    def _other_data(self, info: Info, *, resized: bool, edited: bool, is_first_fit: bool) -> list[str]:
        earlier, now, seeded = info["identity"]["data"], self.stored["data"], self.is_seeded_like(info)
        # Ranks that shared their batches have shown that the labels are the same in every process.
        verified, found = self._shared and info["world_size"] > 1 and not self._job.script, []
        for name in (each for each in now if each in earlier):
            is_labels = "labels" in name or (name == "inputs" and "labels" not in now)
            if self._streams and name in ("inputs", "labels"):
                repeats = seeded and not self._may_be_random
                repeats |= is_labels and (verified or (seeded and edited))
                exactly = repeats and is_first_fit and not resized
            else:
                exactly = edited or seeded or (verified and is_labels)
            if not summaries.are_alike(earlier[name], now[name], exactly=exactly):
                found.append(f"the data have changed: the {name} are not those of the stored run")
        return found

    def _has_the_first_weights(self, info: Info) -> bool:
        """Weights that are drawn with no seed can only be compared as samples."""
        earlier, now = info["identity"], self.stored
        if earlier["weights"] is None:
            return True
        draws_alike = bool(self._job.script) or earlier["initializers"] == now["initializers"]
        exactly = draws_alike and (self.is_seeded_like(info) or self._job_has_chosen_the_seed())
        return summaries.are_alike(
            earlier["weights"], now["weights"], exactly=exactly, error=_WEIGHT_ROUNDING
        )


def _first_weights(model: keras.Model) -> list[Any]:
    """Keras 2 counts some metrics' variables among the weights."""
    counting = set(map(id, fit_internals.metric_variables(model)))
    return [each for each in only_variables(model.weights) if id(each) not in counting]


def _seeds_of_initializers(model: keras.Model) -> str:
    """Keras 3 draws them as it makes a layer."""
    attributes = (each for layer in compat.layers_of(model) for each in vars(layer).values())
    found = (each for each in attributes if isinstance(each, keras.Initializer))
    return place.digest(
        repr([x for each in found if isinstance(x := getattr(each, "seed", None), int)]).encode()
    )


def _of_data(data: dict[str, Any]) -> dict[str, list[summaries.Summary]]:
    """What is known of the data before any are read."""
    found = {name: summaries.of_arrays(each) for name, each in data.items() if are_arrays(each)}
    for name, dataset in data.items():
        if isinstance(dataset, tf.data.Dataset):
            found[f"pipeline's {name}"] = summaries.of_arrays(_contents_of(dataset))
    return found


def _contents_of(dataset: tf.data.Dataset) -> list[np.ndarray]:
    """The arrays that a pipeline slices, its batch sizes and its maps' constants. Its files may move."""
    arrays = [
        compat.array_of(each) for each in pipelines.order_of(dataset)[1] if each.dtype.is_numpy_compatible
    ]
    without_folder = np.frompyfunc(lambda path: path.rpartition(b"/")[2], 1, 1)
    nodes = list(pipelines.nodes(dataset))
    sizes = {pipelines.batch_size(node) for node in nodes if pipelines.kind(node).endswith("Batch")}
    ops = (op for node in nodes for graph in pipelines.graphs(node) for op in graph.get_operations())
    constants = (x.outputs[0] for x in ops if x.type == "Const" and x.outputs[0].dtype.is_floating)
    numbers = {float(np.sum(tf.get_static_value(each), dtype=np.float64)) for each in constants}
    settings = [np.array(sorted(each), np.float64) for each in (sizes, set(filter(np.isfinite, numbers)))]
    return [*(without_folder(each) if each.dtype == object else each for each in arrays), *settings]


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
