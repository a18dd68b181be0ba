"""Examples per second of ordinary Keras scripts: on one host in plain Keras, and on two under `distribute`.

    sudo .venv/bin/python -m benchmarks.scripts [--rate 1gbit] [--rounds 3] [MODEL...]

Each host has one core, and the data are in memory. The runs are interleaved, and the table gives medians
with their range. The last column is the time that the trials of the step's way took.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

from benchmarks.harness import launch, spread, two_hosts

BATCH, WARMUP = 256, 5
#: By model, the options of `distribute` to compare.
VARIANTS = {
    "cifar-cnn": [{}],
    "contrastive": [{}],
    "resnet": [{}, {"sync_batch_norm": False}],
}


def build(name: str) -> object:
    import keras
    import tensorflow as tf

    from hvdtrain import Task
    from hvdtrain.recipes import load_recipe

    class Contrastive(keras.Sequential):
        def train_step(self, batch: tuple) -> dict:
            with tf.GradientTape() as tape:
                first, second = (self(each, training=True) for each in (batch[0], batch[0][:, :, ::-1]))
                loss = self.compute_loss(y=tf.range(BATCH), y_pred=tf.matmul(first, second, transpose_b=True))
            self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
            return {"contrast": loss}

    if name == "contrastive":
        stack = [keras.layers.Conv2D(width, 3, 2, "same", activation="relu") for width in (64, 128, 128)]
        head = [keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(64)]
        model = Contrastive([keras.Input((32, 32, 3)), *stack, *head])
    else:
        model = load_recipe(name).build(Task(num_classes=10, image_size=32, depth=20, dropout=0.5))
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def fit(name: str, options: dict | None, steps: int, output: Path) -> None:
    """Run on each rank."""
    import hvdtrain.keras as hvd

    if options is not None:
        hvd.init()
    import keras
    import tensorflow as tf

    model, ends, checking = build(name), [], [0.0]
    if options is not None:
        from hvdtrain.keras_client.ways import choice

        def timed(*args: object, choose: object = choice.choose, **kwargs: object) -> object:
            began, plan = time.perf_counter(), choose(*args, **kwargs)
            checking.append(time.perf_counter() - began)
            return plan

        choice.choose = timed
        hvd.distribute(model, **options)
    batch = tf.random.stateless_normal((BATCH, 32, 32, 3), (0, 0)), tf.range(BATCH) % 10
    timer = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: ends.append(time.perf_counter() - sum(checking))
    )
    model.fit(
        tf.data.Dataset.from_tensors(batch).repeat(WARMUP + steps),
        verbose=0,
        callbacks=[timer],
        shuffle=False,
    )
    if options is None or hvd.rank() == 0:
        output.write_text(json.dumps([BATCH * steps / (ends[-1] - ends[WARMUP - 1]), sum(checking)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(VARIANTS))
    parser.add_argument("--rate", default="1gbit", help="the link's speed, in tc's units")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--as-rank", nargs=2, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.as_rank:
        fit(flags.models[0], json.loads(flags.as_rank[0]), flags.steps, Path(flags.as_rank[1]))
        return

    print("| model | options | plain Keras | two hosts | ratio | trials, s |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, two_hosts(flags.rate) as hosts:
        output = Path(folder, "result.json")
        for name in flags.models:
            results: dict[str, list] = {json.dumps(options): [] for options in (None, *VARIANTS[name])}
            for _ in range(flags.rounds):
                for options, measured in results.items():
                    command = [
                        "-m",
                        "benchmarks.scripts",
                        name,
                        "--steps",
                        flags.steps,
                        "--as-rank",
                        options,
                        output,
                    ]
                    launch(hosts, *command, ranks=1 if options == "null" else 2)
                    measured.append(json.loads(output.read_text()))
            plain = [speed for speed, _ in results.pop("null")]
            for options, measured in results.items():
                speeds, seconds = zip(*measured, strict=True)
                ratios = [ours / theirs for ours, theirs in zip(speeds, plain, strict=True)]
                cells = [
                    spread(plain, ".0f"),
                    spread(speeds, ".0f"),
                    spread(ratios, ".2f"),
                    spread(seconds, ".1f"),
                ]
                print(f"| {name} | {options} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
