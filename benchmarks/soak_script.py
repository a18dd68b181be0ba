"""The soak's script: plain Keras, on the soak's network. Its argument is the number of epochs."""

import sys

import keras
from sklearn.datasets import load_digits
from soak_recipe import build

from hvdtrain import Task

digits = load_digits()
images = digits.images[..., None].repeat(3, -1).astype("float32") / 16
model = build(Task(num_classes=10, image_size=8))
model.compile(keras.optimizers.SGD(0.02, 0.9), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
model.fit(images, digits.target, 32, int(sys.argv[1]), verbose=0, validation_split=0.2)
