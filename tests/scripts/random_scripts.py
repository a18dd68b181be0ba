"""Builds scripts at random from fits, saves, logs and skips. Each is killed at random, and run to its end.

python random_scripts.py FIRST_SEED COUNT. Every run is a child of this process, which spares it the imports.
"""

import os
import random
import signal
import sys
import textwrap
from pathlib import Path

import keras  # noqa: F401

from hvdtrain.runner.script import run_script
from hvdtrain.runner.target import Target

HEAD = """
import json, os, signal
import keras, numpy as np

def tick():
    '''The process is killed at one of these. It counts them outside anything that a rerun would restore.'''
    os.write(TICKS, b".")
    if os.lseek(TICKS, 0, os.SEEK_CUR) == int(os.environ["KILL_AT"]):
        os.kill(os.getpid(), signal.SIGKILL)

def new_model(seed):
    keras.utils.set_random_seed(seed)
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dropout(0.1), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.05, 0.5), "mse")
    return model

def append(name, *values):
    with open(name, "a") as file:
        print(*values, file=file)

class Best(keras.callbacks.Callback):
    def __init__(self, name):
        self.name, self.best = name, float("inf")

    def on_epoch_end(self, epoch, logs):
        if logs["loss"] < self.best:
            self.best = logs["loss"]
            np.save(self.name, self.model.get_weights()[0])

TICKS, Lambda = int(os.environ["TICKS"]), keras.callbacks.LambdaCallback
ticking = Lambda(on_train_batch_end=lambda *_: tick(), on_epoch_end=lambda *_: tick())
x = np.random.default_rng(0).normal(size=(12, 3)).astype("float32")
model, losses, log = new_model(0), [], open("log.txt", "w")
print("header", file=log)
"""
TAIL = "log.close()\njson.dump(losses, open('losses.json', 'w'))\n"
#: Callbacks that leave their traces only in files, and so may be in a part of the script that is skipped.
IN_FILES = [
    "Lambda(on_epoch_end=lambda epoch, logs: append('epochs.txt', {n}, epoch, logs['loss']))",
    "Lambda(on_train_batch_end=lambda batch, logs: append('batches-{n}.txt', batch, float(logs['loss'])))",
    "Best('best-{n}.npy')",
    "keras.callbacks.CSVLogger('table-{n}.csv')",
]
IN_MEMORY = [
    "Lambda(on_epoch_end=lambda epoch, logs: print({n}, epoch, logs['loss'], file=log))",
    "Lambda(on_epoch_end=lambda epoch, logs: losses.append(logs['loss']))",
]


def stage(draw, n):
    is_skipped = draw.random() < 0.35
    model = "member" if is_skipped else "model"
    callbacks = draw.sample(IN_FILES if is_skipped else IN_FILES + IN_MEMORY, draw.randint(1, 3))
    lines = [f"{model} = new_model({n})"] * (is_skipped or draw.random() < 0.3)
    listed = ", ".join([*callbacks, "ticking"]).format(n=n)
    # Keras shuffles with whichever seed was set last, which in a script that skips work would be another.
    lines += [
        f"history = {model}.fit(x, x.sum(1), 4, {draw.randint(1, 3)}, 0, [{listed}], shuffle=False)",
        "tick()",
    ]
    lines += [f"np.save('weights-{n}.npy', {model}.get_weights()[0])", "tick()"] * (draw.random() < 0.7)
    lines += [f"append('results.txt', {n}, history.history)", "tick()"] * (draw.random() < 0.6)
    if not is_skipped:
        return "\n".join(lines)
    body = "\n".join([*lines, f"open('done-{n}', 'w').close()"])
    return f"if not os.path.exists('done-{n}'):\n" + textwrap.indent(body, "    ")


def run(script, folder, flags, kill_at=0):
    """Return how many ticks the script has made."""
    folder.mkdir(exist_ok=True)
    ticks = os.memfd_create("ticks")
    if not (child := os.fork()):
        os.chdir(folder)
        os.environ.update(KILL_AT=str(kill_at), TICKS=str(ticks))
        sys.exit(run_script(Target(str(script), []), {"output_dir": "run", **flags}))
    status, count = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), os.fstat(ticks).st_size
    assert status == (-signal.SIGKILL if kill_at and count == kill_at else 0), script.read_text()
    return count


def files_in(folder):
    return {each.name: each.read_bytes() for each in folder.iterdir() if each.is_file()}


for seed in range(int(sys.argv[1]), int(sys.argv[1]) + int(sys.argv[2])):
    draw, script = random.Random(seed), Path(f"script-{seed}.py").absolute()
    script.write_text("\n".join([HEAD, *(stage(draw, n) for n in range(1, draw.randint(3, 6))), TAIL]))
    flags = {"keep_checkpoints": 2} | draw.choice([{}, {"checkpoint_every": 2}])
    whole, broken = Path(f"whole-{seed}").absolute(), Path(f"broken-{seed}").absolute()
    ticks = run(script, whole, flags)
    kills = [draw.randint(1, ticks), draw.randint(1, ticks // 2)][: draw.randint(1, 2)]
    for kill_at in [*kills, 0]:
        run(script, broken, flags, kill_at)
    expected, found = files_in(whole), files_in(broken)
    differing = sorted(name for name in expected | found if expected.get(name) != found.get(name))
    print(
        "SEED",
        seed,
        "killed at",
        kills,
        "of",
        ticks,
        "DIFFERING" if differing else "same",
        *differing,
        flush=True,
    )
