"""A recipe as a client of the loop."""

import math
from collections.abc import Generator, Iterator
from dataclasses import asdict, fields
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hvdtrain.parallel import balance
from hvdtrain.recipe_client.backprop import training_transform
from hvdtrain.recipe_client.evaluation import Evaluator
from hvdtrain.recipe_client.models import build_model, heads, load_weights, main_output_only, weight_shapes
from hvdtrain.recipe_client.position import RecipePosition, Scores, stop_reason
from hvdtrain.recipe_client.step import StepInput, TrainStep
from hvdtrain.recipe_client.stepper import Stepper
from hvdtrain.trainer import identity
from hvdtrain.trainer.client import Evaluated, Snapshot
from hvdtrain.trainer.records import Listener


class RecipeClient(Stepper):
    saves_before_evaluating = True

    def __init__(
        self, train: TrainStep, position: RecipePosition, inputs: Iterator[StepInput], listener: Listener
    ) -> None:
        super().__init__(train, position)
        plan, world = self._plan, self._world
        self._inputs, self._listener = inputs, listener
        self._agreed: tuple[int, dict[str, np.ndarray]] | None = None
        with world.long_phase("building the model"):
            # Evaluation and model.keras use this float32 copy, so they never touch live state.
            self._copy = build_model(plan.recipe, plan.task)
            self._final = main_output_only(self._copy)
            per_pass = math.ceil(plan.global_batch / world.size / plan.settings.accumulate)
            self.identity = self._identify() if plan.is_users_recipe else {}
            self._evaluator = Evaluator(world, self._final, plan.recipe, plan.task, plan.dataset, per_pass)

    def batches(self) -> Generator[Iterator[StepInput], None, None]:
        while not self._is_evaluation_due():
            yield self._inputs

    def evaluate(self) -> Evaluated | None:
        if not self._is_evaluation_due():
            return None
        position, data = self.position, self._plan.dataset
        with self._world.long_phase("preparing to evaluate"):
            self.final_model()
        scores, mistakes = self._evaluator()
        position.scores, tally = scores, position.tally
        self._world.on_chief(
            lambda: self._listener.on_confusions(mistakes.record(position.step, data.classes, data.val))
        )
        count = tally.examples or math.nan
        trained = {"train_loss": tally.loss / count, "train_accuracy": tally.right / count}
        # Choosing the best checkpoint by a test set would make that set's score too good.
        score = None if data.val_is_test else scores.val_accuracy
        return Evaluated(position.epochs(self._plan.epoch_size), trained | asdict(scores), score)

    def stop_reason(self) -> str | None:
        return stop_reason(self.position, self._plan.settings)

    def check_replicas(self) -> None:
        self.train.check(self.position.step)

    def check_finite(self) -> None:
        position = self.position
        if self.stop_reason() and position.skipped == position.step and not self._is_scaled():
            self.fail_on_skips(position.step)
        self.train.check_finite(position.step)

    def layout(self) -> dict[str, Any]:
        return self.replica.layout(self.train.strategy.wire)

    def snapshot(self) -> Snapshot:
        train, state = self.train, self.train.state()
        # Averaging the ranks' weights costs an exchange, so a model that is not evaluated is saved with rank
        # 0's.
        evaluated = train.strategy.synchronous or self.position.current_scores or self._is_evaluation_due()
        state.replicated |= self._consensus() if evaluated else train.weights()
        return Snapshot(state, {"weight_shapes": weight_shapes(train.model), "identity": self.identity})

    def describe(self) -> dict[str, Any]:
        train = self.train
        return {
            **self._plan.describe(),
            "world_size": self._world.size,
            "engine": self.replica.engine.name,
            "compression": train.strategy.wire.name,
            "parameters": train.model.count_params(),
            "trained_parameters": sum(train.strategy.sizes),
            "balance": balance.record(self._world, self._plan.slices),
        }

    def final_model(self) -> keras.Model:
        load_weights(self._copy, self._consensus())
        return self._final

    def summarize(self) -> dict[str, Any]:
        position, scores, tally = self.position, self.position.current_scores, self.position.tally
        return {
            "epochs": position.epochs(self._plan.epoch_size),
            "skipped_steps": position.skipped,
            "corrupt_images": position.corrupt,
            "train_loss": tally.loss / tally.examples if tally.examples else None,
            **(asdict(scores) if scores else dict.fromkeys(each.name for each in fields(Scores))),
        }

    def _identify(self) -> dict[str, Any]:
        """Describe the model and probe its outputs, to notice edits to a user's recipe that no flag shows."""
        recipe, task, model = self._plan.recipe, self._plan.task, self._copy
        described = identity.of_model(model) | {
            "the recipe's reference_batch": recipe.reference_batch,
            "the recipe's loss_weights": list(recipe.loss_weights),
            "the number of weights that decay": sum(map(recipe.decays, model.trainable_weights)),
        }
        floats = [each for each in model.weights if "float" in each.dtype]
        for weight, value in zip(floats, identity.probe_weights(floats), strict=True):
            weight.assign(value)
        shape = (task.image_size + 8, task.image_size + 4, 3)
        image = tf.constant(np.random.default_rng(0).integers(0, 256, shape, np.uint8))
        augment = training_transform(recipe, task)
        seeds = (tf.constant([0, number], tf.int64) for number in range(4))
        images = tf.stack([recipe.preprocess(image, task), *(augment(image, seed) for seed in seeds)])
        # Run the probe twice: if the recipe draws numbers without its seed, the outputs cannot be compared.
        first, second = (
            [float(tf.norm(each)) for each in heads(model, images, training=False)[0]] for _ in range(2)
        )
        repeats = first == second and np.array_equal(images[1], augment(image, tf.constant([0, 0], tf.int64)))
        return {"described": described, "probe": first if repeats else None}

    def _consensus(self) -> dict[str, np.ndarray]:
        """Return the weights, averaged over the ranks, that this step saves, evaluates and exports.

        At the end of the run the average must be fresh, so that it includes every step.
        """
        step, reason = self.position.step, self.stop_reason()
        if not self._agreed or self._agreed[0] != step:
            self._agreed = step, self.train.consensus(fresh=reason not in (None, "target_accuracy"))
        return self._agreed[1]

    def _is_evaluation_due(self) -> bool:
        position, every = self.position, self._plan.settings.eval_every
        due = position.consumed == 0 or (every and position.step % every == 0)
        return position.evaluated_step != position.step and bool(due or self.stop_reason())
