"""Deep, transparent and turned images give the pixels that their plain 8-bit copies do."""

import numpy as np
import pytest
from PIL import Image, ImageOps

from hvdtrain import Task
from hvdtrain.data.images import for_tensorflow
from hvdtrain.recipes import load_recipe
from tests.data.samples import encoded, opened, picture, write

GREY = np.arange(256, dtype=np.uint8).reshape(16, 16)


def png_48(values):
    import tensorflow as tf

    return tf.io.encode_png(values[..., None].repeat(3, -1)).numpy()


def ink(colour):
    return encoded(Image.fromarray(np.dstack([0 * GREY + colour] * 3 + [GREY if colour else ~GREY])), "PNG")


FORMS = {
    "8 in 16": lambda: encoded(Image.fromarray(GREY.astype(np.uint16)), "PNG"),
    "10 in 16": lambda: encoded(Image.fromarray(GREY.astype(np.uint16) * 4), "PNG"),
    "12 in 16": lambda: encoded(Image.fromarray(GREY.astype(np.uint16) * 16), "PNG"),
    "12 in 16, colour": lambda: png_48(GREY.astype(np.uint16) * 16),
    "16": lambda: encoded(Image.fromarray(GREY.astype(np.uint16) * 257), "PNG"),
    "float": lambda: encoded(Image.fromarray(GREY / np.float32(255)), "TIFF"),
    "black ink": lambda: ink(0),
    "white ink": lambda: ink(255),
}


def as_trained_and_served(root, content):
    from hvdtrain.data.pipeline import validation_batches
    from hvdtrain.recipe_client.serving import _decode

    for name in ("train/a", "train/b"):
        write(
            root / name / "1.png", content + b"\0"
        )  # Without the byte, the validation image would be a copy.
    write(root / "val/a/1.png", content)
    data = opened(root)
    (batch,) = validation_batches(data.val, lambda image: image, rank=0, size=1, batch=1)
    served = [] if content.startswith(b"II") else [_decode(content, data.conversion)]
    return data, [data.val.pixels(0), batch.images[0], *served]


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_8_bit_copy(tmp_path, form):
    for pixels in as_trained_and_served(tmp_path, FORMS[form]())[1]:
        np.testing.assert_allclose(np.float32(pixels), GREY[..., None].repeat(3, -1), atol=1)


def test_one_scale_serves_the_whole_set(tmp_path):
    write(tmp_path / "val/b/dark.png", encoded(Image.fromarray(GREY.astype(np.uint16)), "PNG"))
    for name in ("train/a", "train/b"):
        write(tmp_path / name / "1.png", FORMS["12 in 16"]())
    data = opened(tmp_path)
    assert data.conversion[:2] == (0, 4096) and data.val.pixels(0).max() == 15


@pytest.mark.parametrize("turn", range(2, 9))
def test_a_photo_is_turned_by_tensorflow(tmp_path, turn):
    exif = Image.Exif()
    exif.endian, exif[0x0112] = "<>"[turn % 2], turn
    data, results = as_trained_and_served(tmp_path, content := encoded(picture(0), exif=exif))
    assert for_tensorflow(content, data.conversion) is content
    with Image.open(tmp_path / "val/a/1.png") as image:
        for pixels in results:
            np.testing.assert_allclose(np.float32(pixels), ImageOps.exif_transpose(image), atol=2)


@pytest.mark.parametrize("turn", range(1, 9))
def test_a_recipe_that_turns_a_photo_late_gives_what_the_upright_pixels_do(turn):
    import tensorflow as tf

    from hvdtrain.data.orientation import photo_of

    exif, task, seed = Image.Exif(), Task(num_classes=2, image_size=8), tf.constant([turn, 1], tf.int64)
    exif[0x0112] = turn
    pixels = np.random.default_rng(0).integers(256, size=(27, 43, 3), dtype=np.uint8)
    image = photo_of(tf.constant(pixels), encoded(picture(0), exif=exif)).upright()
    for recipe in map(load_recipe, ("resnet", "resnet50", "inception", "alexnet")):
        for transform in (recipe.preprocess, lambda image, task, r=recipe: r.augment(image, seed, task)):
            np.testing.assert_allclose(
                transform(image, task), transform(tf.constant(image.numpy()), task), atol=2e-3
            )
