"""A script that knows nothing of ranks, and does all that real ones do besides training."""

import csv
import json
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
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
x = np.load("made/x.npy")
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
    Path(folder, "own").write_bytes(pickle.dumps(ROWS))
    result["temporary"] = pickle.loads(Path(folder, "own").read_bytes())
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
callbacks = [best, keras.callbacks.CSVLogger("made/history.csv")]
history = model.fit(data, epochs=3, validation_data=(x, y), callbacks=callbacks, verbose=0, shuffle=False)
keras.saving.save_model(model, "made/model.keras")
backbone.save_weights("made/backbone.weights.h5")
backbone.load_weights("made/backbone.weights.h5")
loaded = keras.saving.load_model(timed / "best.keras")
numbers = [*history.history["loss"], best.best, loaded.evaluate(x, y, verbose=0)]
numbers += keras.saving.load_model("made/model.keras").predict(x[:3], verbose=0).ravel().tolist()
result["files"] = sorted(os.listdir("made")), Path("made/log.txt").read_text(), os.listdir("moved")
print("RESULT", json.dumps([result, np.asarray(numbers, float).tolist()]))
