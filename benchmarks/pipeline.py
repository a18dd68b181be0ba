"""What real images cost a rank that has one core, as a share of the throughput on synthetic ones.

    python -m benchmarks.pipeline RECIPE DATA_DIR [--batch N] [--rounds N]

One training step runs in turn on three sources, so that a noisy machine slows all alike: a resident
batch, `--dataset synthetic` through the recipe's augmentation, and the real images. Times are the
process's CPU time. Then the pipeline runs alone, to show whether its memory stays flat.
"""

import argparse
import itertools
import os
import statistics
import time
from pathlib import Path

from hvdtrain import cluster
from hvdtrain.data import open_dataset
from hvdtrain.data.opening import open_path
from hvdtrain.data.readers.folder import Options
from hvdtrain.recipe_client.recipe import Task
from hvdtrain.recipes import load_recipe


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def main(arguments: argparse.Namespace) -> None:
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    world = cluster.World()
    cluster.load_tensorflow(world)
    import keras
    import tensorflow as tf

    from hvdtrain.data.pipeline import training_batches
    from hvdtrain.recipe_client.stepper import training_transform

    recipe = load_recipe(arguments.recipe)
    size = recipe.defaults["image_size"]
    real = open_path(world, arguments.data_dir, Options())
    task = Task(num_classes=len(real.classes), image_size=size, depth=recipe.defaults.get("depth"))
    made = open_dataset(
        world, data_dir=None, dataset="synthetic", image_size=size, num_classes=task.num_classes
    )
    model, optimizer = recipe.build(task), keras.optimizers.SGD(1e-3, momentum=0.9)

    @tf.function
    def step(images, labels, weights):
        with tf.GradientTape() as tape:
            logits = tf.nest.flatten(model(images, training=True))[0]
            loss = tf.reduce_mean(weights * tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

    augment = training_transform(recipe, task)
    position = dict(
        rank=0, size=1, global_batch=arguments.batch, seed=0, epoch=0, consumed=0, epoch_size=10**9
    )
    synthetic, images = (training_batches(data.train, augment, **position) for data in (made, real))
    sources = {"resident": itertools.repeat(next(synthetic)), "synthetic": synthetic, "real": images}
    seconds: dict[str, list[float]] = {name: [] for name in sources}
    for _ in range(2 + arguments.rounds):
        for name, source in sources.items():
            began = time.process_time()
            step(*next(source))
            seconds[name].append(time.process_time() - began)
    for name, times in seconds.items():
        ratio = statistics.median(
            ours / theirs for ours, theirs in zip(times[2:], seconds["real"][2:], strict=True)
        )
        each = statistics.median(times[2:]) / arguments.batch
        print(f"{name:<10}{each * 1e3:8.2f} ms an image; real images reach {ratio:.1%} of this")

    sizes, began = [], time.process_time()
    for _ in range(5):
        for _ in range(arguments.alone // 5):
            next(images)
        sizes.append(f"{resident_megabytes():.0f}")
    each = (time.process_time() - began) / (arguments.alone * arguments.batch)
    print(f"the pipeline alone: {each * 1e3:.3f} ms an image; MB after each fifth: {' '.join(sizes)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("recipe")
    parser.add_argument("data_dir")
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--alone", type=int, default=500, help="steps of the pipeline alone")
    main(parser.parse_args())
