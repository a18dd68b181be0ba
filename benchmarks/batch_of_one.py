"""Time each recipe on one image and on two, at its real size: training, evaluating, and the exported graph.

python -m benchmarks.batch_of_one [RECIPE...]
"""

import argparse
import time
from functools import partial

from hvdtrain import Task
from hvdtrain.cluster import World
from hvdtrain.parallel.tensorflow.devices import load_tensorflow
from hvdtrain.recipes import RECIPES, load_recipe


def quickest(work, *arguments) -> float:
    times = []
    for _ in range(6):
        began = time.perf_counter()
        work(*arguments)
        times.append(time.perf_counter() - began)
    return min(times)


def measure(name: str) -> list[float]:
    import tensorflow as tf

    from hvdtrain.parallel.fused_batch_norm import fuse_batch_norm
    from hvdtrain.parallel.tensorflow.cpu_kernels import avoiding_slow_kernels
    from hvdtrain.recipe_client.models import build_model, heads, main_output_only
    from hvdtrain.recipe_client.serving import Classifier

    recipe = load_recipe(name)
    size = recipe.defaults["image_size"]
    task = Task(num_classes=10, image_size=size, depth=recipe.defaults.get("depth"))
    model = main_output_only(build_model(recipe, task))
    fuse_batch_norm(model)
    traced = partial(tf.function, input_signature=[tf.TensorSpec([None, size, size, 3])], autograph=False)

    @traced
    def train(images):
        with tf.GradientTape() as tape:
            logits = heads(model, images, training=True)[0]
        return tape.gradient(logits, model.trainable_weights)

    @traced
    def evaluate(images):
        with avoiding_slow_kernels():
            return heads(model, images, training=False)

    exported = Classifier(model, recipe, task, list("0123456789")).from_pixels
    works = ((train, tf.float32), (evaluate, tf.float32), (exported, tf.uint8))
    times = [[quickest(work, tf.ones([n, size, size, 3], dtype)) for n in (1, 2)] for work, dtype in works]
    return [one / two for one, two in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=list(RECIPES))
    names = parser.parse_args().recipes
    load_tensorflow(World())
    print("| one image, as a share of two | training | evaluating and predicting | exported |")
    for name in names:
        print(f"| {name} | {' | '.join(f'{share:.2f}' for share in measure(name))} |", flush=True)


if __name__ == "__main__":
    main()
