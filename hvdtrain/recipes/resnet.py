"""ResNet of depth 6n+2 for CIFAR-10 (He et al., 2015), trained as in tensorflow/models `official/r1/resnet`.

Departures from that script: the default depth is 20, shortcuts are zero-padded as in the paper,
batch-norm momentum is 0.9, and a rate that is scaled up for a larger batch is reached over 5 epochs.
"""

from __future__ import annotations

from hvdtrain.recipe_client.recipe import Recipe, Task
from hvdtrain.recipes import transforms
from hvdtrain.recipes.blocks import conv_norm
from hvdtrain.recipes.lazy import keras, layers, ops

DEPTH = 20
MAX_DEPTH = 1202


def check(task: Task) -> None:
    depth = DEPTH if task.depth is None else task.depth
    if depth % 6 != 2 or not 8 <= depth <= MAX_DEPTH:
        raise ValueError(f"--depth must be 6n+2 from 8 to {MAX_DEPTH}, such as 20, 32 or 56; got {depth}")


def block(x: keras.KerasTensor, width: int) -> keras.KerasTensor:
    added = width - x.shape[-1]
    y = conv_norm(x, width, 3, 2 if added else 1, padding=1)
    y = conv_norm(y, width, 3, relu=False)
    if added:
        x = layers.AveragePooling2D(1, strides=2)(x)
        x = ops.pad(x, [[0, 0], [0, 0], [0, 0], [added // 2, added // 2]])
    return layers.ReLU()(layers.Add()([x, y]))


def build(task: Task) -> keras.Model:
    depth = task.depth or DEPTH
    images = keras.Input((task.image_size, task.image_size, 3), name="images")
    x = conv_norm(images, 16, 3)
    for width in (16, 32, 64):
        for _ in range(depth // 6):
            x = block(x, width)
    x = keras.layers.GlobalAveragePooling2D()(x)
    return keras.Model(images, keras.layers.Dense(task.num_classes, name="logits")(x), name=f"resnet{depth}")


recipe = Recipe(
    name="resnet",
    build=build,
    check=check,
    preprocess=transforms.standardized,
    augment=transforms.shifted_and_standardized,
    # The original script applies weight decay to batch norm's scales and offsets too.
    decays=lambda variable: True,
    reference_batch=128,
    defaults={
        "depth": DEPTH,
        "image_size": 32,
        "epochs": 182,
        "batch_size": 128,
        "optimizer": "momentum",
        "momentum": 0.9,
        "learning_rate": 0.1,
        "lr_schedule": "steps:50%,75%",
        "warmup_epochs": 5.0,
        "weight_decay": 2e-4,
    },
)
