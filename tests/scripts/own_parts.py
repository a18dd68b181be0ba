"""What `own_data.py` imports from beside it. No worker can import this."""

import time

import keras
import numpy as np
from PIL import Image


class Halving(keras.optimizers.Adam):
    def update_step(self, gradient, variable, learning_rate):
        super().update_step(gradient, variable, learning_rate / 2)


class Files(keras.utils.PyDataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        time.sleep(0.02)
        numbers = np.arange(6 * index, 6 * index + 6)
        return np.float32([Image.open(f"images/{n % 3}/{n}.png") for n in numbers]), numbers % 3
