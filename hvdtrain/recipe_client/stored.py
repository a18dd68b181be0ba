"""A run's model, read back from one of its checkpoints."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hvdtrain.checkpoint import Checkpoint, RunFolder, Store, cloud
from hvdtrain.checkpoint.store import SHARED
from hvdtrain.cluster import World
from hvdtrain.data.conversion import PixelConversion
from hvdtrain.errors import InputError
from hvdtrain.recipe_client.plan import stored_conversion
from hvdtrain.recipe_client.recipe import Recipe, Task
from hvdtrain.trainer.settings import Settings

if TYPE_CHECKING:
    import keras

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StoredRun:
    checkpoint: Checkpoint

    @classmethod
    def find(cls, world: World, run: str, which: str) -> StoredRun:
        """Take the `best` or the `last` checkpoint of a run folder, which only rank 0 needs. Collective."""

        def on_chief() -> Checkpoint:
            folder = RunFolder(cloud.readable(run))
            fetch = cloud.mirror_of(run).fetch if cloud.is_remote(run) else None
            store = Store(folder.checkpoints, fetch=fetch)
            found = store.best() if which == "best" else store.last()
            if found is None or "recipe_reference" not in found.info:
                problem = "holds no checkpoint of a recipe" if folder.path.is_dir() else "is not a folder"
                raise InputError(f"{run} {problem}: give the --output-dir of a training run")
            if which == "best" and found.info["data"].get("val_is_test"):
                log.warning("%s has a test set but no validation set, so the last checkpoint is used", run)
            return found

        return cls(world.on_chief(on_chief))

    @property
    def reference(self) -> str:
        return str(self.checkpoint.info["recipe_reference"])

    @property
    def settings(self) -> Settings:
        return Settings(**self.checkpoint.info["settings"])

    @property
    def task(self) -> Task:
        return Task(**self.checkpoint.info["task"])

    @property
    def classes(self) -> list[str]:
        return list(self.checkpoint.info["data"]["classes"])

    @property
    def conversion(self) -> PixelConversion:
        return stored_conversion(self.checkpoint.info)

    def model(self, world: World, recipe: Recipe) -> keras.Model:
        """The float32 model, without auxiliary heads. Collective."""
        from hvdtrain.recipe_client import models

        with world.long_phase("building the model"), world.raise_together():
            model = models.build_model(recipe, self.task)
            if models.weight_shapes(model) != self.checkpoint.info["weight_shapes"]:
                raise InputError(
                    f"the recipe {recipe.name} no longer builds the model in {self.checkpoint.path}"
                )

        def read() -> dict:
            arrays = self.checkpoint.read(SHARED)
            return {name: arrays[name] for name in models.weight_names(model)}

        with world.long_phase("loading the weights"):
            models.load_weights(model, world.on_chief(read))
        return models.main_output_only(model)
