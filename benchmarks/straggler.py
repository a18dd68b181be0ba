"""What `--staleness` gains when one rank, drawn at random each step, is held up.

    sudo .venv/bin/python -m benchmarks.straggler [--rounds 3] [--hold-up brief|long]

cifar-cnn under `--strategy partial --partitions 4`, on two test hosts with one core each and no limit on
the link. The hold-up is a simulated one: a sleep in the forward pass, of 50 ms or of 300.
"""

import argparse
import json
import random
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import launch, spread, table, two_hosts
from hvdtrain import Task
from hvdtrain.cluster import launched_rank
from hvdtrain.recipes import cifar_cnn


def build(task: Task, delay_seconds: float) -> Any:
    import keras
    import tensorflow as tf

    draws = random.Random(0)  # the same on both ranks

    def perhaps_sleep() -> float:
        time.sleep(delay_seconds * (draws.randrange(2) == launched_rank()))
        return 0.0

    images = keras.Input((task.image_size, task.image_size, 3))
    late = keras.layers.Lambda(
        lambda x: x + tf.reshape(tf.cast(tf.numpy_function(perhaps_sleep, [], tf.float64), x.dtype), []),
        output_shape=lambda shape: shape,
    )
    return keras.Model(images, cifar_cnn.build(task)(late(images)))


brief = replace(cifar_cnn.recipe, build=partial(build, delay_seconds=0.05))
long = replace(cifar_cnn.recipe, build=partial(build, delay_seconds=0.3))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--hold-up", choices=["brief", "long"], default="long")
    flags = parser.parse_args()
    model = f"benchmarks.straggler:{flags.hold_up}"
    command = f"-m hvdtrain benchmark --model {model} --num-batches 80 --strategy partial"
    speeds: dict[int, list[float]] = {0: [], 4: []}
    with tempfile.TemporaryDirectory() as folder, two_hosts() as hosts:
        output = Path(folder, "result.json")
        for _ in range(flags.rounds):
            for staleness, found in speeds.items():
                launch(hosts, *command.split(), "--staleness", staleness, "--json", output)
                found.append(json.loads(output.read_bytes())["images_per_second"])
    print(table(["staleness", "images/s"], [[key, spread(found, ".0f")] for key, found in speeds.items()]))


if __name__ == "__main__":
    main()
