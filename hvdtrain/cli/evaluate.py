"""`hvdtrain evaluate RUN`."""

import argparse
import json
from contextlib import suppress
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from hvdtrain import cluster
from hvdtrain.checkpoint import RunFolder
from hvdtrain.checkpoint.files import write_json
from hvdtrain.cli.parser import given
from hvdtrain.cli.ranks import on_all_ranks
from hvdtrain.cli.run_arguments import open_run, run_parser
from hvdtrain.errors import InputError
from hvdtrain.parallel.tensorflow.devices import load_tensorflow
from hvdtrain.trainer.settings import DATA_SETTINGS

if TYPE_CHECKING:
    from hvdtrain.data import Dataset
    from hvdtrain.recipe_client.stored import StoredRun


def main(argv: list[str]) -> int:
    parser = run_parser("evaluate", "Score a run's model on its validation data, on any number of ranks.")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument("--all-classes", action="store_true", help="list every class, however many there are")
    parser.add_argument(
        "--save", action="store_true", help="store the misclassified examples in RUN, for `hvdtrain report`"
    )
    parser.add_named(*DATA_SETTINGS, "stall_timeout")
    return on_all_ranks(lambda: (parser.parse_args(argv),), _evaluate)


def _evaluate(world: cluster.World, flags: argparse.Namespace) -> int:
    from hvdtrain.data.subsets import numbered_as
    from hvdtrain.recipe_client.plan import open_data
    from hvdtrain.reporting import classes
    from hvdtrain.reporting.terminal import as_text

    run, recipe = open_run(world, flags)
    chosen = given(flags, DATA_SETTINGS)
    if chosen.keys() & {"data_dir", "dataset"} and chosen.get("dataset") != "synthetic":
        dataset = _other_data(world, run, dict.fromkeys(DATA_SETTINGS) | chosen)
    else:
        dataset = open_data(world, replace(run.settings, **chosen))
    with world.raise_together():
        dataset = numbered_as(run.classes, dataset).with_conversion(run.conversion)
    load_tensorflow(world)
    from hvdtrain.recipe_client.evaluation import Evaluator

    scores, mistakes = Evaluator(world, run.model(world, recipe), recipe, run.task, dataset)()
    step, names = run.checkpoint.step, run.classes
    if flags.save:
        path = RunFolder(flags.run).mistakes
        world.on_chief(lambda: write_json(path, mistakes.record(step, names, dataset.val), indent=None))
    if world.is_chief and flags.json:
        by_class = [{"class": names[row.label], **row._asdict()} for row in mistakes.by_class(len(names))]
        pairs = [{"class": names[a], "predicted": names[b], "count": n} for a, b, n in mistakes.confusions()]
        print(json.dumps({"step": step, **asdict(scores), "classes": by_class, "confusions": pairs}))
    elif world.is_chief:
        print(
            f"{run.checkpoint.path}: top-1 {scores.val_accuracy:.2%}  top-5 {scores.val_top5_accuracy:.2%}  "
            f"loss {scores.val_loss:.4f}  on {scores.val_examples:,} images"
        )
        most = len(names) if flags.all_classes else classes.MOST_CLASSES
        tables = classes.scores(mistakes, names, most), classes.confusions(mistakes, names)
        for rows in filter(None, tables):
            print(f"\n{as_text(rows)}")
    return 0


def _other_data(world: cluster.World, run: "StoredRun", chosen: dict[str, Any]) -> "Dataset":
    """Open the data set that the flags name, for scoring.

    Its validation images are scored, or all of its images if it has none. If it turns out to be the data set
    that the run trained on, it is split as it was then, so that no training image is scored.
    """
    from hvdtrain.data import open_dataset
    from hvdtrain.data.subsets import narrow

    data, stored = open_dataset(world, **chosen, scoring=True), run.settings
    with world.raise_together():
        if stored.num_classes and stored.num_classes < len(data.classes):
            data = narrow(data, stored.num_classes, None)
    if stored.val_split and not chosen["val_split"]:
        with suppress(InputError):
            own = narrow(data, None, stored.val_split)
            if own.fingerprint == run.checkpoint.info["data"]["fingerprint"]:
                return own
    return data if len(data.val) else replace(data, val=data.train)
