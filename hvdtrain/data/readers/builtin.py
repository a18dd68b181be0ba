"""Data that needs no files: scikit-learn's handwritten digits, and random images."""

import numpy as np
from PIL import Image

from hvdtrain.data.index import Dataset, Examples
from hvdtrain.data.stores import Pixels
from hvdtrain.errors import InputError

_DIGIT_SIZE = 32
_SYNTHETIC_TRAIN, _SYNTHETIC_VAL, _SYNTHETIC_DISTINCT = 12_800, 256, 64


def digits() -> Dataset:
    """Return the 1,797 UCI digits, enlarged from 8 x 8. Every fifth is for validation."""
    try:
        from sklearn.datasets import load_digits
    except ImportError as error:
        raise InputError("--dataset digits needs scikit-learn: pip install scikit-learn") from error
    loaded = load_digits()
    small = np.round(loaded.images * (255 / 16)).astype(np.uint8)
    size = (_DIGIT_SIZE, _DIGIT_SIZE)
    images = [Image.fromarray(each).resize(size, Image.Resampling.BILINEAR).convert("RGB") for each in small]
    examples = Examples.of(Pixels(np.stack([np.asarray(image) for image in images])), loaded.target)
    held_out = np.arange(len(examples)) % 5 == 0
    classes = tuple("0123456789")
    return Dataset("digits", classes, examples.select(~held_out), examples.select(held_out), mirror=False)


def synthetic(image_size: int, num_classes: int | None) -> Dataset:
    """Return a few fixed random images, repeated. Each keeps its label, so the loss can fall."""
    num_classes = num_classes or (10 if image_size <= 64 else 1000)
    shape = (_SYNTHETIC_DISTINCT, image_size, image_size, 3)
    store = Pixels(np.random.RandomState(0).randint(256, size=shape, dtype=np.uint8))
    rows = np.arange(_SYNTHETIC_TRAIN, dtype=np.int32) % _SYNTHETIC_DISTINCT
    train = Examples(store, rows, rows % np.int32(num_classes))
    return Dataset(
        "synthetic", tuple(map(str, range(num_classes))), train, train.select(slice(_SYNTHETIC_VAL))
    )
