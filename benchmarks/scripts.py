"""Ordinary Keras scripts: on one host in plain Keras, and on two under hvdtrain or Horovod's own tape.

    sudo .venv/bin/python -m benchmarks.scripts [--rate 1gbit] [--round-trip MS] [--compression FORMAT]
        [--only CONTENDER,...] [--commit REV] [MODEL...]

Each host has one core. In each round every contender is launched once, and trains all the models in turn.
With --commit, that commit of hvdtrain is a further contender. The table gives medians with their range. The
first step's seconds count from the call of `fit`. The peak memory is rank 0's over a launch, so name one
model to see its own.
"""

import argparse
import importlib
import itertools
import json
import os
import resource
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import ROOT, launch, spread, table, two_hosts
from benchmarks.script_models import MODELS, ONLY_UNDER_RUN, batches, build, gan_step, write_photos
from hvdtrain.cluster import launched_rank

WARMUP = 3
#: By a contender's name, the models that it runs, if not all.
CONTENDERS = {
    "plain Keras": None,
    "distribute": tuple(name for name in MODELS if name not in ONLY_UNDER_RUN),
    "hvdtrain run": None,
    "Horovod's tape": ("transformer", "resnet"),
    # Plain Keras on both hosts at once, each with half of the batch. They exchange nothing.
    "separate hosts": ("transformer", "lstm"),
}


def median_seconds(fit: Any, data: Any, package: str = "keras") -> tuple[float, float]:
    """Of a call's batches, and the seconds until the first has ended. `package` is the model's Keras."""
    keras = importlib.import_module(package)
    ends, timer = [time.perf_counter()], keras.callbacks.Callback()
    timer.on_train_batch_end = lambda *_, **__: ends.append(time.perf_counter())
    fit(data, verbose=0, callbacks=[timer])
    return float(np.median(np.diff(ends[WARMUP + 1 :]))), ends[1] - ends[0]


def own_loop_seconds(step: Any, data: Any) -> tuple[float, float]:
    """The same, for a loop of the script's own."""
    ends = [time.perf_counter()]
    for batch in data:
        step(*batch)
        ends.append(time.perf_counter())
    return float(np.median(np.diff(ends[WARMUP + 1 :]))), ends[1] - ends[0]


def later_epochs_seconds(model: Any, data: Any) -> tuple[float, float]:
    """Of a batch from the third epoch on, as a mean over whole epochs, and of the whole first epoch."""
    import keras

    begins, ends = [], []
    timer = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda *_: begins.append(time.perf_counter()),
        on_epoch_end=lambda *_: ends.append(time.perf_counter()),
    )
    model.fit(**data, epochs=4, verbose=0, callbacks=[timer])
    seconds = np.subtract(ends, begins)
    return float(seconds[2:].mean()) / timer.params["steps"], float(seconds[0])


def with_horovod(model: Any, data: Any) -> float:
    import horovod.tensorflow as hvd
    import tensorflow as tf

    @tf.function
    def step(x: Any, y: Any) -> None:
        with tf.GradientTape() as tape:
            loss = model.loss(y, model(x, training=True))
        model.optimizer.apply(hvd.DistributedGradientTape(tape).gradient(loss, weights), weights)

    weights, ends = [each.value for each in model.trainable_weights], []
    for x, y in data:
        step(x[hvd.rank() :: hvd.size()], y[hvd.rank() :: hvd.size()])
        ends.append(time.perf_counter())
    return float(np.median(np.diff(ends[WARMUP:])))


def measure(contender: str, names: list[str], steps: int, folder: Path, compression: str) -> None:
    """Run on each rank, or under `hvdtrain run` as the script."""
    import hvdtrain.keras as hvd  # Its import turns oneDNN on, for every contender.

    is_ours = contender.startswith("distribute")
    if is_ours or contender == "separate hosts":
        hvd.init()
    elif contender == "Horovod's tape":
        os.environ["HOROVOD_CYCLE_TIME"] = "5"  # as in benchmarks.peers
        import horovod.tensorflow

        horovod.tensorflow.init()
    results = {}
    for name in names:
        data = batches(name, WARMUP + steps, folder)
        if "own loop" in name:
            results[name] = own_loop_seconds(gan_step(), data)
            continue
        model = build(name)
        if contender == "Horovod's tape":
            results[name] = with_horovod(model, data), 0.0
            continue
        if contender == "separate hosts":
            data = data.map(lambda *parts: tuple(each[: each.shape[0] // 2] for each in parts))
            hvd.barrier()
        if is_ours:
            hvd.distribute(model, compression=compression, **MODELS[name])
        method = model.evaluate if "evaluating" in name else partial(model.fit, shuffle=False)
        if name.startswith("dense"):
            count = 100 * steps
            seconds = [
                _seconds(method, batches(name, each, folder), "callback" in name)
                for each in (10, 10, 10 + count)
            ]
            results[name] = (seconds[2] - seconds[1]) / count, seconds[0]
        elif isinstance(data, dict):
            results[name] = later_epochs_seconds(model, data)
        else:
            results[name] = median_seconds(method, data, "tf_keras" if "Keras 2" in name else "keras")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    if not launched_rank():
        (folder / "result.json").write_text(
            json.dumps({name: (*each, peak) for name, each in results.items()})
        )


def _seconds(method: Any, data: Any, is_watched: bool) -> float:
    """Of one pass. It leaves out the deletion of the iterator, for which plain Keras may wait for seconds."""
    import keras

    marks: list[float] = []
    timer, hooks = (
        keras.callbacks.Callback(),
        ["on_epoch_begin", "on_epoch_end", "on_test_begin", "on_test_end"],
    )
    for hook in hooks + ["on_train_batch_end", "on_test_batch_end"] * is_watched:
        setattr(timer, hook, lambda *_, **__: marks.append(time.perf_counter()))
    method(data, verbose=0, callbacks=[timer])
    return marks[-1] - marks[0]


def _program_at(commit: str, folder: Path) -> list[str]:
    """Python's arguments for this file, with another commit's package in the place of ours."""
    archive = subprocess.run(
        ["git", "archive", commit, "hvdtrain"], cwd=ROOT, capture_output=True, check=True
    )
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    start = "runpy.run_module('benchmarks.scripts', run_name='__main__')"
    return ["-c", f"import runpy, sys; sys.path.insert(0, {str(folder)!r}); {start}"]


def _launches(contender: str, names: list[str], compression: str) -> Iterator[tuple[list[str], list[str]]]:
    """Python's arguments, and the models for that launch. Flags of `hvdtrain run` hold for them all."""
    if contender != "hvdtrain run":
        yield ["-m", "benchmarks.scripts"], names
        return
    for is_usual, group in itertools.groupby(
        sorted(names, key=lambda x: bool(MODELS[x])), lambda x: not MODELS[x]
    ):
        flags = ["--compression", compression, *([] if is_usual else ["--no-sync-batch-norm"])]
        yield ["-m", "hvdtrain", "run", *flags, "benchmarks/run_as_script.py"], list(group)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=[name for name in MODELS if name != "large"])
    parser.add_argument("--rate", default="1gbit", help="the link's speed, in tc's units")
    parser.add_argument("--round-trip", type=float, metavar="MS")
    parser.add_argument("--compression", default="none", metavar="FORMAT")
    parser.add_argument("--only", type=lambda text: text.split(","), metavar="CONTENDER,...")
    parser.add_argument("--commit", metavar="REV")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--as-rank", nargs=2, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.as_rank:
        measure(flags.as_rank[0], flags.models, flags.steps, Path(flags.as_rank[1]), flags.compression)
        return

    measured: dict[tuple[str, str], list] = {}
    with tempfile.TemporaryDirectory() as folder, two_hosts(flags.rate) as hosts:
        if flags.round_trip:
            hosts.delay(flags.round_trip)
        write_photos(Path(folder), WARMUP + flags.steps)
        contenders, programs = (
            {k: v for k, v in CONTENDERS.items() if k in ("plain Keras", *(flags.only or [k]))},
            {},
        )
        if flags.commit:
            contenders[name := f"distribute at {flags.commit}"] = CONTENDERS["distribute"]
            programs[name] = _program_at(flags.commit, Path(folder))
        for _ in range(flags.rounds):
            for contender, only in contenders.items():
                chosen = [name for name in flags.models if name in (only or MODELS)]
                for usual, names in _launches(contender, chosen, flags.compression) if chosen else ():
                    program = programs.get(contender, usual)
                    own = [
                        "--steps",
                        flags.steps,
                        "--compression",
                        flags.compression,
                        "--as-rank",
                        contender,
                        folder,
                    ]
                    launch(hosts, *program, *names, *own, ranks=1 + (contender != "plain Keras"))
                    for name, result in json.loads(Path(folder, "result.json").read_text()).items():
                        measured.setdefault((name, contender), []).append(result)
    rows = []
    for (name, contender), results in sorted(
        measured.items(), key=lambda each: flags.models.index(each[0][0])
    ):
        seconds, firsts, peaks = zip(*results, strict=True)
        gains = [plain / own for (plain, *_), own in zip(measured[name, "plain Keras"], seconds, strict=True)]
        milliseconds = spread([1000 * each for each in seconds], ".2f")
        costs = (f"{statistics.median(each):.1f}" for each in (firsts, peaks))
        rows.append((name, contender, milliseconds, spread(gains, ".2f"), *costs))
    print(table(["model", "contender", "ms a batch", "times as fast", "first step, s", "peak MB"], rows))


if __name__ == "__main__":
    main()
