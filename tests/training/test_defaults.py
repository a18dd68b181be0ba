"""What a command chooses by itself is safe, and stays as it was for a stored run."""

import json
import shutil
import signal
from pathlib import Path
from unittest import mock

import pytest

from hvdtrain.cluster import signals
from tests.commands import TINY, Run, _run, hvdtrain
from tests.ranks import Ranks, on

pytestmark = pytest.mark.extra


def chosen(run, name):
    return json.loads((run.folder / "config.json").read_text())["settings"][name]


@pytest.mark.parametrize(
    ("command", "name"),
    [("plain --strategy partial", "stand_in"), ("noisy --global-batch-size 14", "sync_batch_norm")],
)
def test_it_is_on_unless_the_user_or_the_stored_run_says_otherwise(train, command, name):
    assert chosen(train(f"{command} --max-steps 2"), name) is True
    without = train(f"{command} --max-steps 2 --no-{name}")
    assert chosen(train(f"{command} --max-steps 4", resume=without), name) is False


def test_evaluate_scores_bare_folders_of_some_classes(train, images, tmp_path):
    run = train("plain")
    for name in ("digit 3", "digit 8"):
        shutil.copytree(images / "val" / name, tmp_path / name)
    whole, part = (
        json.loads(hvdtrain("evaluate", run.folder, "--json", *flags)[1])
        for flags in ([], ["--data-dir", tmp_path])
    )
    recalls = [[each["classes"][label]["recall"] for label in (3, 8)] for each in (whole, part)]
    assert recalls[0] == recalls[1] and part["val_examples"] == len(list(tmp_path.glob("*/*")))


@on(Ranks(2, "mpi"))
def test_a_signal_ends_a_long_evaluation_and_the_rerun_makes_up_for_it(world):
    from hvdtrain.recipe_client import evaluation

    argv = [
        "train",
        f"{TINY}:plain",
        "--dataset",
        "digits",
        "--image-size",
        "4",
        "--max-steps",
        "3",
        "--output-dir",
        "run",
    ]
    even_slice = evaluation.even_slice

    def signalled(*args):
        if world.rank == 1:
            signal.raise_signal(signal.SIGUSR1)
        return even_slice(*args)

    with (
        mock.patch.object(evaluation, "even_slice", signalled),
        mock.patch.object(signals, "EVALUATION_GRACE_SECONDS", 0),
    ):
        assert _run(world, argv)[0] == 75
    assert Run(Path("run")).summary["status"] == "interrupted"
    assert _run(world, argv)[0] == 0 and Run(Path("run")).summary["val_examples"] == 360


@on(Ranks(2, "mpi"))
def test_a_signal_ends_a_script_s_long_validation(world):
    import keras

    from tests.library.test_trusted_folder import script

    class Signal(keras.callbacks.Callback):
        def on_test_begin(self, logs=None):
            if world.rank == 1:
                signal.raise_signal(signal.SIGUSR1)

    unbroken = script(folder="unbroken", batch_size=2)[0]
    with mock.patch.multiple(signals, EVALUATION_GRACE_SECONDS=0, _received=False), pytest.raises(SystemExit):
        script(Signal(), batch_size=2)
    assert not Run(Path("run")).summary["epochs"] and script(batch_size=2)[0] == unbroken
