"""Time plain Keras's `fit` on a recipe's model and one resident batch, with `hvdtrain benchmark`'s flags."""

import argparse
import json
import os
import time
from pathlib import Path

from hvdtrain import Task
from hvdtrain.recipes import load_recipe


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--json", type=Path, required=True)
    for name in ("--batch-size", "--num-batches", "--num-warmup-batches"):
        parser.add_argument(name, type=int, required=True)
    flags = parser.parse_args()
    os.environ["TF_ENABLE_ONEDNN_OPTS"] = "1"  # as hvdtrain sets it
    import keras
    import tensorflow as tf

    recipe = load_recipe(flags.model)
    side = recipe.defaults["image_size"]
    classes = 1000 if side > 64 else 10
    model = recipe.build(Task(num_classes=classes, image_size=side))
    adam = recipe.defaults["optimizer"] == "adam"
    optimizer = keras.optimizers.Adam() if adam else keras.optimizers.SGD(0.005, momentum=0.9)
    model.compile(
        optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"]
    )
    images = tf.random.normal((flags.batch_size, side, side, 3))
    batches = tf.data.Dataset.from_tensors(
        (images, tf.random.uniform(images.shape[:1], 0, classes, tf.int32))
    )
    ends: list[float] = []
    clock = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: ends.append(time.perf_counter())
    )
    model.fit(batches.repeat(flags.num_warmup_batches + flags.num_batches), verbose=0, callbacks=[clock])
    seconds = ends[-1] - ends[flags.num_warmup_batches - 1]
    flags.json.write_text(json.dumps({"images_per_second": flags.batch_size * flags.num_batches / seconds}))


if __name__ == "__main__":
    main()
