"""What `evaluate`, `predict` and `export` share: naming a run and loading its recipe."""

import argparse

from hvdtrain.cli.parser import Parser, typed
from hvdtrain.cluster import World
from hvdtrain.errors import InputError
from hvdtrain.recipe_client import trust
from hvdtrain.recipe_client.recipe import Recipe
from hvdtrain.recipe_client.stored import StoredRun
from hvdtrain.recipes import load_recipe
from hvdtrain.trainer import values


def run_parser(command: str, description: str) -> Parser:
    parser = Parser(prog=f"hvdtrain {command}", description=description)
    parser.add_argument("run", metavar="RUN", type=typed(values.path), help="a run folder")
    parser.add_argument(
        "--checkpoint",
        type=typed(values.one_of("last", "best")),
        default="last",
        metavar="last|best",
        help="the newest checkpoint (the default), or the one with the best validation accuracy",
    )
    parser.add_argument(
        "--recipe",
        metavar="MODULE:RECIPE",
        help="where to load the run's recipe from, if it has moved or changed",
    )
    return parser


def open_run(world: World, flags: argparse.Namespace) -> tuple[StoredRun, Recipe]:
    run = StoredRun.find(world, flags.run, flags.checkpoint)
    digest = None if flags.recipe else trust.digest_of(run.reference)
    trusted = world.on_chief(lambda: digest if trust.is_trusted(run.reference, digest) else "")
    with world.raise_together():
        if digest != trusted:
            raise InputError(
                f"{flags.run} was trained with the recipe {run.reference!r}, which is missing, or is code "
                "that you have not trained with. To run it, name it with --recipe"
            )
        try:
            return run, load_recipe(flags.recipe or run.reference)
        except InputError as error:
            raise InputError(f"{error}. Say where the run's recipe is with --recipe") from None
