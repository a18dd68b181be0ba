"""`hvdtrain predict RUN FILE_OR_FOLDER...`."""

import argparse
from contextlib import nullcontext
from dataclasses import replace

from hvdtrain import cluster
from hvdtrain.cli.parser import typed
from hvdtrain.cli.ranks import on_all_ranks
from hvdtrain.cli.run_arguments import open_run, run_parser
from hvdtrain.errors import InputError
from hvdtrain.parallel.tensorflow.devices import load_tensorflow
from hvdtrain.trainer import values


def main(argv: list[str]) -> int:
    parser = run_parser("predict", "Name the likeliest classes of each image, on any number of ranks.")
    parser.add_argument("images", metavar="FILE_OR_FOLDER", nargs="+")
    parser.add_argument(
        "--top", type=typed(values.integer(1)), default=1, metavar="K", help="list the K likeliest classes"
    )
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each image")
    parser.add_argument(
        "--csv", type=typed(values.path), metavar="FILE", help="write a CSV file with a row for each image"
    )
    parser.add_named("stall_timeout")
    return on_all_ranks(lambda: (parser.parse_args(argv),), _predict)


def _predict(world: cluster.World, flags: argparse.Namespace) -> int:
    from hvdtrain.data.unlabelled import find_images
    from hvdtrain.reporting.answers import check_csv, writing_answers

    run, recipe = open_run(world, flags)
    world.on_chief(lambda: check_csv(flags.csv))
    images, top, unusable = find_images(world, flags.images), min(flags.top, len(run.classes)), 0
    images = replace(images, conversion=run.conversion._replace(turns=True))
    load_tensorflow(world)
    from hvdtrain.recipe_client.prediction import predict

    answers = predict(world, run.model(world, recipe), recipe, run.task, images, top)
    output = writing_answers(run.classes, top, len(images), flags.csv, flags.json)
    with output if world.is_chief else nullcontext(print) as write:
        for answer in answers:
            write(answer)
            unusable += bool(answer.error)
    return InputError.exit_code if world.broadcast(unusable) else 0
