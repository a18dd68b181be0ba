"""What a run is going to do, and whether it may continue the run that it finds."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from hvdtrain.cluster import World
from hvdtrain.data import Dataset, open_dataset
from hvdtrain.data.conversion import PixelConversion
from hvdtrain.errors import InputError
from hvdtrain.recipe_client.defaults import global_batch
from hvdtrain.recipe_client.recipe import Recipe, Task
from hvdtrain.recipe_client.schedule import batch_scale
from hvdtrain.trainer.settings import BATCH_SETTINGS, DATA_SETTINGS, DECLARED, Settings, flag

#: A change to one of these is allowed on resume, and logged.
_NOTABLE = ("epochs", "accumulate", "precision", "xla", "distributed_after")


@dataclass(frozen=True, kw_only=True)
class RunPlan:
    #: The recipe as the user named it, so that it can be loaded again.
    reference: str
    recipe: Recipe
    settings: Settings
    dataset: Dataset
    task: Task
    global_batch: int
    #: Each rank's number of rows in the global batch, under `--balance`.
    slices: list[int] | None = None

    @property
    def is_users_recipe(self) -> bool:
        return ":" in self.reference

    @property
    def epoch_size(self) -> int:
        return self.settings.epoch_size or len(self.dataset.train)

    @property
    def rate_scale(self) -> float:
        return batch_scale(self.settings, self.global_batch, self.recipe.reference_batch)

    def describe(self) -> dict[str, Any]:
        """Return the plan's entries for config.json and each checkpoint."""
        data, settings = self.dataset, asdict(self.settings)
        for name in ("data_dir", "config_dir"):
            settings[name] = settings[name] and str(Path(settings[name]).absolute())
        return {
            "recipe": self.recipe.name,
            "recipe_reference": self.reference,
            "settings": {**settings, "lr_scaling": self.settings.scaling},
            "global_batch_size": self.global_batch,
            "task": asdict(self.task),
            "data": {
                "format": data.format,
                "fingerprint": data.fingerprint,
                "train_examples": len(data.train),
                "val_examples": len(data.val),
                "val_is_test": data.val_is_test,
                "classes": list(data.classes),
                "tones": data.conversion.to_stored(),
            },
        }


def require_same_settings(world: World, recipe: Recipe, settings: Settings) -> None:
    shared = {flag(name): value for name, value in asdict(settings).items() if not DECLARED[name]["local"]}
    world.require_same({"the recipe": recipe.name, **shared})


def open_data(world: World, settings: Settings) -> Dataset:
    names = (*DATA_SETTINGS, "num_classes", "image_size")
    return open_dataset(world, **{name: getattr(settings, name) for name in names})


def make_plan(
    world: World, reference: str, recipe: Recipe, settings: Settings, earlier: dict[str, Any] | None = None
) -> RunPlan:
    """Open the data, and check the settings against it. A resume may keep the `earlier` run's batch."""
    with world.raise_together():
        # Check the task first with a guessed number of classes, since opening the data can mean a download.
        _check_task(recipe, _task(settings, settings.num_classes or 2, mirror=True))
    dataset = open_data(world, settings)
    batch = global_batch(settings, recipe, world.size)
    if earlier and _keeps_batch(settings, earlier["settings"]):
        batch = earlier["global_batch_size"]
    settings = _resolve_choices(settings, earlier)
    if earlier:
        dataset = dataset.with_conversion(stored_conversion(earlier))
    task = _task(settings, len(dataset.classes), mirror=dataset.mirror)
    plan = RunPlan(
        reference=reference, recipe=recipe, settings=settings, dataset=dataset, task=task, global_batch=batch
    )
    with world.raise_together():
        if task.num_classes < 2:
            raise InputError(
                f"{settings.data_dir} has one class, {dataset.classes[0]!r}, so there is nothing to learn"
            )
        _check_task(recipe, task)
        if settings.accumulate > -(-batch // world.size):
            raise InputError(
                f"--accumulate {settings.accumulate} leaves a pass without examples: the global batch is "
                f"{batch}, over {world.size} rank(s)"
            )
    return plan


def changes(earlier: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Describe the settings that have changed on resume and are allowed to."""
    names = {
        "world_size": "the number of ranks",
        "global_batch_size": "the global batch",
        "compression": "the wire format",
        "engine": "the engine",
    }
    rows = [(label, earlier[key], now[key]) for key, label in names.items()]
    rows += [(flag(name), earlier["settings"].get(name), now["settings"][name]) for name in _NOTABLE]
    return [f"{label} was {old}, and is now {new}" for label, old, new in rows if old != new]


def stored_conversion(info: dict[str, Any]) -> PixelConversion:
    return PixelConversion.from_stored(info["data"].get("tones", {"ground": None}))


def _resolve_choices(settings: Settings, earlier: dict[str, Any] | None) -> Settings:
    """Fill the choices that the user left open from the stored run.

    A new run's batch norm is chosen later, as it depends on the engine.
    """
    chosen: dict[str, Any] = {"stand_in": settings.strategy == "partial" and settings.suits_low_bits}
    if earlier:
        chosen = {name: bool(earlier["settings"].get(name)) for name in ("sync_batch_norm", "stand_in")}
    return replace(
        settings, **{name: value for name, value in chosen.items() if getattr(settings, name) is None}
    )


def _task(settings: Settings, num_classes: int, *, mirror: bool) -> Task:
    shape = {name: getattr(settings, name) for name in ("image_size", "depth", "dropout")}
    return Task(num_classes=num_classes, mirror=mirror, **shape)


def _check_task(recipe: Recipe, task: Task) -> None:
    try:
        if recipe.check:
            recipe.check(task)
    except ValueError as error:
        raise InputError(str(error)) from None


def _keeps_batch(settings: Settings, earlier: dict[str, Any]) -> bool:
    """Whether a resume keeps the stored global batch.

    The same command keeps it even on a different number of ranks. A new value for a batch flag changes it.
    """
    chosen = [getattr(settings, name) for name in BATCH_SETTINGS]
    unchanged = chosen == [earlier[name] for name in BATCH_SETTINGS]
    return not any(chosen) or (unchanged and settings.accumulate == earlier["accumulate"])


def differences(earlier: dict[str, Any], now: dict[str, Any]) -> list[str]:
    if earlier["recipe"] != now["recipe"]:
        return [f"the recipe was {earlier['recipe']}, and is now {now['recipe']}"]
    # A setting that is newer than the checkpoint counts as having had its default.
    old = {**asdict(Settings(sync_batch_norm=False, stand_in=False)), **earlier["settings"]}
    new = now["settings"]
    names = [name for name, details in DECLARED.items() if details["fixed"] and old[name] != new[name]]
    found = [f"{flag(name)} was {_shown(old[name])}, and is now {_shown(new[name])}" for name in names]
    if new["epochs"] < old["epochs"]:
        found.append(f"--epochs was {old['epochs']}, and is now {new['epochs']} (it can only grow)")
    if earlier["data"]["fingerprint"] != now["data"]["fingerprint"]:
        was, new_data = _data(earlier), _data(now)
        found.append(
            f"the data set was {was}, and is now {new_data}"
            if was != new_data
            else f"the data set has other files or labels than before ({was})"
        )
    return found


def _shown(value: object) -> object:
    return "not set" if value is None or value is False else "set" if value is True else value


def _data(description: dict[str, Any]) -> str:
    data, settings = description["data"], description["settings"]
    counts = f"{data['train_examples']:,} + {data['val_examples']:,} images in {len(data['classes'])} classes"
    return f"{settings['data_dir'] or settings['dataset'] or 'cifar10'} with {counts}"
