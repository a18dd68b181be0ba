"""What `--staleness` gains when one rank, drawn at random each step, is held up.

    sudo .venv/bin/python -m benchmarks.straggler [--rounds 3]

cifar-cnn under `--strategy partial --partitions 4`, on two test hosts with one core each and no limit on
the link. The hold-up is a simulated one: a sleep in the forward pass.
"""

import argparse
import json
import random
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.harness import launch, spread, table, two_hosts
from hvdtrain import Task
from hvdtrain.cluster import launched_rank
from hvdtrain.recipes import cifar_cnn

DELAY_SECONDS = 0.05


def build(task: Task) -> Any:
    import keras
    import tensorflow as tf

    draws = random.Random(0)  # the same on both ranks

    def perhaps_sleep() -> float:
        time.sleep(DELAY_SECONDS * (draws.randrange(2) == launched_rank()))
        return 0.0

    images = keras.Input((task.image_size, task.image_size, 3))
    late = keras.layers.Lambda(
        lambda x: x + tf.reshape(tf.cast(tf.numpy_function(perhaps_sleep, [], tf.float64), x.dtype), []),
        output_shape=lambda shape: shape,
    )
    return keras.Model(images, cifar_cnn.build(task)(late(images)))


recipe = replace(cifar_cnn.recipe, build=build)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    command = "-m hvdtrain benchmark --model benchmarks.straggler:recipe --num-batches 80 --strategy partial"
    speeds: dict[int, list[float]] = {0: [], 4: []}
    with tempfile.TemporaryDirectory() as folder, two_hosts() as hosts:
        output = Path(folder, "result.json")
        for _ in range(rounds):
            for staleness, found in speeds.items():
                launch(hosts, *command.split(), "--staleness", staleness, "--json", output)
                found.append(json.loads(output.read_bytes())["images_per_second"])
    print(table(["staleness", "images/s"], [[key, spread(found, ".0f")] for key, found in speeds.items()]))


if __name__ == "__main__":
    main()
