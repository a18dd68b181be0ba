"""`hvdtrain export RUN`."""

from pathlib import Path

from hvdtrain import cluster
from hvdtrain.cli.parser import typed
from hvdtrain.cli.run_arguments import open_run, run_parser
from hvdtrain.errors import InputError
from hvdtrain.parallel.tensorflow.devices import load_tensorflow
from hvdtrain.reporting import logs
from hvdtrain.trainer import values


def main(argv: list[str]) -> int:
    description = "Write a SavedModel that takes image files or pixels and gives class names."
    parser, path = run_parser("export", description), typed(values.path)
    parser.add_argument(
        "-o", "--output", type=path, metavar="DIR", help="where to write it (default: RUN/saved_model)"
    )
    flags = parser.parse_args(argv)
    logs.to_console(0)
    world = cluster.World()
    run, recipe = open_run(world, flags)
    folder = Path(flags.output or Path(flags.run) / "saved_model")
    if folder.is_file() or (any(folder.glob("*")) and not (folder / "saved_model.pb").exists()):
        raise InputError(f"--output {folder} holds something other than a SavedModel: give a new folder")
    load_tensorflow(world)
    from hvdtrain.recipe_client.serving import Classifier

    Classifier(run.model(world, recipe), recipe, run.task, run.classes, run.conversion).export(
        folder.resolve()
    )
    print(f"wrote {folder} from {run.checkpoint.path}")
    return 0
