"""A script that knows nothing of ranks, and does all that real ones do besides training."""

import atexit
import bz2
import csv
import fcntl
import glob
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
import uuid
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import keras
import numpy as np
import tensorflow as tf
from beside import ROWS

keras.utils.set_random_seed(1)
result = {"argv": sys.argv[1:], "name": __name__}
x = np.random.normal(size=(ROWS, 5)).astype("float32")
y = x[:, :1] * 2

os.mkdir("made")
try:
    os.mkdir("made")
except FileExistsError:
    result["second mkdir"] = "refused"
for line in ("one", "two"):
    with open("made/log.txt", "a") as file:
        print(line, file=file)
    result[line] = Path("made/log.txt").read_text()
np.save("made/x.npy", x)
with open("made/x.npy") as lock:
    fcntl.flock(lock, fcntl.LOCK_EX)
    x = np.load("made/x.npy", mmap_mode="r+")
    x -= 0.5
with open("made/table.csv", "x", newline="") as file:
    csv.writer(file).writerows(y.tolist())
with h5py.File("made/y.h5", "w") as file:
    file["y"] = y
with h5py.File("made/y.h5") as file:
    y = file["y"][:]
with zipfile.ZipFile("made/packed.zip", "w") as archive:
    archive.write("made/log.txt", "inner/log.txt")
fetched = keras.utils.get_file("packed.zip", Path("made/packed.zip").resolve().as_uri(), cache_dir="made")
zipfile.ZipFile(fetched).extractall("unpacked")
shutil.move("unpacked/inner", "moved")
shutil.rmtree("unpacked")
subprocess.run("echo shell >> made/log.txt", shell=True, check=True)
with tempfile.TemporaryDirectory() as folder:
    subprocess.run(["cp", "made/log.txt", folder], check=True)
    result["temporary"] = Path(folder, "log.txt").read_text()


def append(line):
    with open("made/log.txt", "a") as file:
        print(line, file=file)


ThreadPoolExecutor().submit(append, "thread").result()
atexit.register(lambda: append(f"exit {model.evaluate(x, y, verbose=0):.3f}"))
os.write(os.open("made/log.txt", os.O_WRONLY | os.O_APPEND), b"raw\n")
with bz2.open("made/log.bz2", "at") as file:
    file.write("row\n")
database = sqlite3.connect("made/results.db", isolation_level=None)
database.execute("create table if not exists results(score)")
database.execute("insert into results values (0.9)")
Path("made", f"part-{uuid.uuid4()}").touch()  # As a partitioned Parquet table names its files.
result["lines"] = len(list(tf.data.TextLineDataset("made/log.txt")))
with tf.summary.create_file_writer("events").as_default():
    tf.summary.write("rows", ROWS, step=0)

# The real one shuffles in another order than plain Keras does.
strategy = tf.distribute.MirroredStrategy() if "hvdtrain" in sys.modules else tf.distribute.get_strategy()
with strategy.scope():
    backbone = keras.Sequential([keras.Input((5,)), keras.layers.Dense(8, "tanh"), keras.layers.Dropout(0.2)])
    model = keras.Sequential([keras.Input((5,)), backbone, keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.02), "mse")
data = tf.data.Dataset.from_tensor_slices((x, y)).cache("made/cache")
data = data.shuffle(ROWS).batch(8 * strategy.num_replicas_in_sync)
timed = Path(f"at-{time.time_ns()}")
timed.mkdir()
best = keras.callbacks.ModelCheckpoint(timed / "best.keras", save_best_only=True)
callbacks = [best, keras.callbacks.CSVLogger("made/history.csv"), keras.callbacks.TensorBoard("board")]
history = model.fit(data, epochs=3, validation_data=(x, y), callbacks=callbacks, verbose=0, shuffle=False)
keras.saving.save_model(model, "made/model.keras")
backbone.save_weights("made/backbone.weights.h5")
backbone.load_weights("made/backbone.weights.h5")
loaded = keras.saving.load_model(timed / "best.keras")
numbers = [*history.history["loss"], best.best, loaded.evaluate(x, y, verbose=0)]
numbers += keras.saving.load_model("made/model.keras").predict(x[:3], verbose=0).ravel().tolist()
result["files"] = len(os.listdir("made")), Path("made/log.txt").read_text(), os.listdir("moved")
result["rows"] = (
    database.execute("select count(*) from results").fetchone(),
    bz2.decompress(Path("made/log.bz2").read_bytes()).decode(),
)
result["events"] = len(glob.glob("board/train/events*"))


class Counted(keras.utils.PyDataset):
    """It reshuffles whenever it is asked for its length."""

    def __len__(self):
        result["lengths"] = result.get("lengths", 0) + 1
        self.order = np.random.permutation(ROWS)
        return 3

    def __getitem__(self, index):
        rows = self.order[8 * index : 8 * index + 8]
        return x[rows], y[rows]


numbers += model.fit(Counted(), epochs=2, verbose=0).history["loss"]
numbers += ThreadPoolExecutor().submit(loaded.fit, x, y, verbose=0).result().history["loss"]
numbers.append(loaded.evaluate(x, y, verbose=0))
until = time.monotonic() + 0.5
while time.monotonic() < until:
    loaded.train_on_batch(x, y)
print("RESULT", json.dumps([result, np.asarray(numbers, float).tolist()]))
