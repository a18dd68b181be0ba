"""The CIFAR-10 model of mesh-umn/TF.AKO, after Ako (Watcharapichat et al., 2016).

It has 17 MB of gradient and little arithmetic, which makes it a hard test of the network between hosts.
"""

from __future__ import annotations

from hvdtrain.recipe_client.recipe import Recipe, Task
from hvdtrain.recipes import transforms
from hvdtrain.recipes.lazy import keras, layers

DROPOUT = 0.5


def build(task: Task) -> keras.Model:
    images = keras.Input((task.image_size, task.image_size, 3), name="images")
    x = layers.Conv2D(32, 5, padding="same", activation="relu")(images)
    x = layers.MaxPooling2D(2, padding="same")(x)
    x = layers.Conv2D(64, 3, padding="same", activation="relu")(x)
    x = layers.Conv2D(64, 3, padding="same", activation="relu")(x)
    x = layers.MaxPooling2D(2, padding="same")(x)
    x = layers.Dense(1024, activation="relu")(layers.Flatten()(x))
    x = layers.Dropout(DROPOUT if task.dropout is None else task.dropout)(x)
    return keras.Model(images, layers.Dense(task.num_classes, name="logits")(x), name="cifar_cnn")


recipe = Recipe(
    name="cifar-cnn",
    build=build,
    preprocess=transforms.standardized,
    reference_batch=128,
    defaults={
        "image_size": 32,
        "dropout": DROPOUT,
        "epochs": 10,
        "batch_size": 128,
        "optimizer": "adam",
        "learning_rate": 1e-3,
        "lr_schedule": "constant",
        "warmup_epochs": 0.0,
        "weight_decay": 0.0,
    },
)
