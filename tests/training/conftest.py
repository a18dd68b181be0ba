import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """Class folders of 203 training images, one of them corrupt, and 41 validation images."""
    root, digits = tmp_path_factory.mktemp("images"), load_digits()
    for index in range(244):
        folder = root / ("train" if index < 203 else "val") / f"digit {digits.target[index]}"
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(digits.images[index] * 15)).save(folder / f"{index}.png")
    (root / "train/digit 7/7.png").write_bytes(b"\x89PNG no more")
    return root
