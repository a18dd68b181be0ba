"""`hvdtrain RECIPE` and `hvdtrain train MODULE:RECIPE`."""

from dataclasses import asdict
from typing import Any

from hvdtrain import cluster
from hvdtrain.cli import config_file
from hvdtrain.cli.aliases import translate
from hvdtrain.cli.parser import Parser
from hvdtrain.cli.ranks import on_all_ranks
from hvdtrain.errors import InputError
from hvdtrain.recipe_client.defaults import recipe_defaults, resolve
from hvdtrain.recipe_client.recipe import Recipe
from hvdtrain.recipes import RECIPES, load_recipe
from hvdtrain.trainer.settings import DECLARED, Settings

_DESCRIPTION = (
    "Train a model, on every rank that a launcher has started or in a single process. "
    "Running the same command again resumes the run."
)


def main(argv: list[str]) -> int:
    return on_all_ranks(lambda: (*argv[:1], *parse_training(argv)), _train, interruptible=True)


def _train(world: cluster.World, reference: str, recipe: Recipe, settings: Settings) -> int:
    from hvdtrain.recipe_client.run import train

    return train(world, reference, recipe, settings)


def parse_training(argv: list[str]) -> tuple[Recipe, Settings]:
    """Read a recipe's name and the flags after it."""
    if not argv or argv[0].startswith("-"):
        training_parser("train MODULE:RECIPE", asdict(Settings())).parse_known_args(argv)
        raise InputError("name the recipe first, as in `hvdtrain train my_module:recipe --epochs 5`")
    name, recipe = argv[0], load_recipe(argv[0])
    command = name if name in RECIPES else "train"
    defaults = {**asdict(Settings()), **recipe_defaults(recipe)}
    parser = training_parser(name if name in RECIPES else f"train {name}", defaults)
    flags = vars(parser.parse_args(translate(command, argv[1:])))
    path = flags.pop("config")
    return recipe, resolve(recipe, flags if path is None else config_file.merge_with_flags(path, flags))


def training_parser(command: str, defaults: dict[str, Any]) -> Parser:
    parser = Parser(prog=f"hvdtrain {command}", usage="%(prog)s [flags]", description=_DESCRIPTION)
    parser.add_argument("--config", metavar="FILE.toml", help="read settings from a file; flags override it")
    parser.add_settings(DECLARED, defaults)
    return parser
