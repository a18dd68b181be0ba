"""A command's settings: the user's choices, with the recipe's defaults for the rest."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hvdtrain.errors import InputError
from hvdtrain.recipe_client.recipe import Recipe
from hvdtrain.trainer.settings import (
    BATCH_SETTINGS,
    DECLARED,
    FTRL_NEEDS_ALLREDUCE,
    USUAL_RATES,
    Settings,
    flag,
    validate_flags,
)


def resolve(recipe: Recipe, chosen: Mapping[str, Any]) -> Settings:
    """Combine the user's parsed choices with the recipe's defaults.

    The batch settings get no default here, so that a resumed run can tell whether the user has set them.
    """
    defaults = recipe_defaults(recipe)
    for name in ("depth", "dropout"):
        if name in chosen and name not in defaults:
            raise InputError(f"{flag(name)} does not apply to the recipe {recipe.name}")
    if all(name in chosen for name in BATCH_SETTINGS):
        raise InputError("give --batch-size (per rank) or --global-batch-size (in all), not both")

    own = defaults.get("optimizer", Settings.optimizer)
    optimizer = chosen.get("optimizer", own)
    if "learning_rate" not in defaults or USUAL_RATES[optimizer] != USUAL_RATES[own]:
        defaults["learning_rate"] = USUAL_RATES[optimizer]
    if "compression" in chosen or "quantization_bits" in chosen:
        defaults.update(compression="none", quantization_bits=32)
    defaults.update(dict.fromkeys(BATCH_SETTINGS))
    settings = Settings(**{"output_dir": f"runs/{recipe.name}", **defaults, **chosen})
    if settings.freeze and not settings.init_from:
        raise InputError("--freeze keeps all layers but the last as they start, so it needs --init-from")
    settings = validate_flags(settings, chosen)
    if settings.strategy == "allreduce":
        return settings
    if optimizer == "ftrl":
        raise InputError(FTRL_NEEDS_ALLREDUCE)
    if settings.engine not in ("auto", "mpi"):
        raise InputError(
            f"--strategy {settings.strategy} runs on the mpi engine: leave out --engine {settings.engine}"
        )
    if settings.stand_in and not settings.suits_low_bits:
        raise InputError(f"--stand-in needs sgd, momentum, nesterov, adam or adamw, not {optimizer}")
    return replace(settings, engine="mpi")


def recipe_defaults(recipe: Recipe) -> dict[str, Any]:
    """Check a recipe's defaults as if they had been typed."""
    defaults = {}
    for name, value in recipe.defaults.items():
        if name not in DECLARED:
            raise InputError(f"the recipe {recipe.name} has a default for {name!r}, which is not a setting")
        try:
            defaults[name] = None if value is None else DECLARED[name]["parse"](str(value))
        except ValueError as error:
            raise InputError(f"the recipe {recipe.name} has {name} = {value!r}: {error}") from None
    return defaults


def global_batch(settings: Settings, recipe: Recipe, world_size: int) -> int:
    per_rank, total = settings.batch_size, settings.global_batch_size
    if not (per_rank or total):
        per_rank, total = (recipe.defaults.get(name) for name in BATCH_SETTINGS)
    return total or (per_rank or recipe.reference_batch) * world_size * settings.accumulate
