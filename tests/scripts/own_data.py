"""A script that makes its data in the working folder, and trains on them as files and as arrays."""

import json
import os

import keras
import numpy as np
from own_parts import Files, Halving
from PIL import Image

keras.utils.set_random_seed(0)
pixels, labels = np.random.randint(0, 256, (36, 64, 64, 3), "uint8"), np.arange(36) % 3
for n, image in enumerate(pixels):
    os.makedirs(f"images/{n % 3}", exist_ok=True)
    Image.fromarray(image).save(f"images/{n % 3}/{n}.png")

stack = [keras.layers.Rescaling(1 / 255), keras.layers.Flatten(), keras.layers.Dense(3, "softmax")]
model = keras.Sequential([keras.Input((64, 64, 3)), *stack])
model.compile(Halving(1e-5), "sparse_categorical_crossentropy")
folders = keras.utils.image_dataset_from_directory("images", image_size=(64, 64), batch_size=6, verbose=False)
losses = model.fit(folders, epochs=2, verbose=0, shuffle=False).history["loss"]
losses += model.fit(Files(), epochs=2, verbose=0).history["loss"]
losses += model.fit(np.float32(pixels), labels, 9, epochs=3, verbose=0).history["loss"]
print("RESULT", json.dumps(losses))
