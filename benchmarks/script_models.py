"""The models and data of `benchmarks.scripts`."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

#: By a model's name, the options of `distribute`.
MODELS: dict[str, dict[str, Any]] = {
    "photos": {},
    "transformer": {},
    "lstm": {},
    "resnet": {},
    "resnet, each rank's statistics": {"sync_batch_norm": False},
    "contrastive": {},
    "resnet, on arrays": {},
    "photos, from a PyDataset": {},
    "resnet, in Keras 2": {},
    "gan, in its own loop": {},
    "dense": {},
    "dense, with a batch callback": {},
    "dense, with AUC and a batch callback": {},
    "dense, with 10 steps a call": {},
    "dense, evaluating": {},
    "dense, evaluating with a batch callback": {},
    "large": {},
}
#: These are shared by `hvdtrain run` alone.
ONLY_UNDER_RUN = ("resnet, in Keras 2", "gan, in its own loop")
_ROWS = {
    "photos": 32,
    "transformer": 128,
    "lstm": 256,
    "resnet": 128,
    "contrastive": 256,
    "gan": 128,
    "dense": 32,
    "large": 32,
}


def write_photos(folder: Path, steps: int) -> None:
    """Links to one photo of 1,024 x 768 pixels."""
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (96, 128, 3), np.uint8))
    noise.resize((1024, 768), Image.Resampling.BICUBIC).save(folder / "photo.jpg", quality=90)
    for number in range(steps * _ROWS["photos"]):
        (folder / f"photos/{number % 2}").mkdir(parents=True, exist_ok=True)
        os.link(folder / "photo.jpg", folder / f"photos/{number % 2}/{number}.jpg")


def batches(name: str, count: int, folder: Path) -> Any:
    import keras
    import tensorflow as tf

    rows = _ROWS[kind := name.partition(",")[0]]
    if "arrays" in name:
        images = np.random.default_rng(0).random((rows * count, 32, 32, 3), np.float32)
        return {"x": images, "y": np.arange(len(images)) % 10, "batch_size": rows}
    if "PyDataset" in name:

        class Photos(keras.utils.PyDataset):
            paths = sorted(map(str, folder.glob("photos/*/*")))

            def __len__(self) -> int:
                return len(self.paths) // rows

            def __getitem__(self, index: int) -> tuple:
                paths = self.paths[index * rows :][:rows]
                images = [np.asarray(Image.open(each).resize((96, 96))) for each in paths]
                return np.stack(images), np.array([int(Path(each).parent.name) for each in paths])

        return {"x": Photos()}
    if kind == "photos":
        flip = keras.layers.RandomFlip("horizontal", seed=0)
        data = keras.utils.image_dataset_from_directory(
            folder / "photos", image_size=(96, 96), seed=0, verbose=False
        )
        return data.map(lambda x, y: (flip(x), y))
    if kind in ("transformer", "lstm"):
        x = y = tf.random.stateless_uniform((rows, 48), (0, 0), 0, 96, tf.int32)
    else:
        x = tf.random.stateless_normal(
            (rows, 20) if kind in ("dense", "large") else (rows, 32, 32, 3), (0, 0)
        )
        y = tf.range(rows) % (2 if "AUC" in name else 10)
    return tf.data.Dataset.from_tensors((x, y)).repeat(count)


def gan_step() -> Any:
    """A DCGAN's step in a script with no `fit`: two models, two optimizers and drawn noise."""
    import keras
    import tensorflow as tf
    from keras import layers

    generator = keras.Sequential([keras.Input((100,)), layers.Dense(4096), layers.Reshape((4, 4, 256))])
    for width in (128, 64, 3):
        generator.add(layers.BatchNormalization())
        generator.add(layers.ReLU())
        generator.add(layers.Conv2DTranspose(width, 4, 2, "same", activation="tanh" if width == 3 else None))
    stack = [layers.Conv2D(width, 4, 2, "same", activation="relu") for width in (64, 128, 256)]
    critic = keras.Sequential(
        [keras.Input((32, 32, 3)), *stack, layers.Flatten(), layers.Dropout(0.3), layers.Dense(1)]
    )
    optimizers = [keras.optimizers.Adam(2e-4, 0.5) for _ in (generator, critic)]

    @tf.function
    def step(images: tf.Tensor, labels: tf.Tensor) -> None:
        with tf.GradientTape(persistent=True) as tape:
            drawn = generator(tf.random.normal([_ROWS["gan"], 100]), training=True)
            real, fake = critic(images, training=True), critic(drawn, training=True)
            losses = [tf.nn.softplus(-fake), tf.nn.softplus(fake) + tf.nn.softplus(-real)]
            losses = [tf.reduce_mean(each) for each in losses]
        weights = [generator.trainable_weights, critic.trainable_weights]
        gradients = [tape.gradient(loss, own) for loss, own in zip(losses, weights, strict=True)]
        for optimizer, own_gradients, own in zip(optimizers, gradients, weights, strict=True):
            optimizer.apply(own_gradients, own)

    return step


def _resnet_in_keras_2() -> Any:
    """ResNet-20."""
    import tf_keras
    from tf_keras import layers

    def normalized(x: Any, width: int, side: int, stride: int) -> Any:
        return layers.BatchNormalization()(layers.Conv2D(width, side, stride, "same", use_bias=False)(x))

    x = layers.ReLU()(normalized(images := tf_keras.Input((32, 32, 3)), 16, 3, 1))
    for width in (16, 16, 16, 32, 32, 32, 64, 64, 64):
        stride = width // x.shape[-1]
        branch = normalized(layers.ReLU()(normalized(x, width, 3, stride)), width, 3, 1)
        x = layers.ReLU()(layers.Add()([branch, x if stride == 1 else normalized(x, width, 1, stride)]))
    model = tf_keras.Model(images, layers.Dense(10)(layers.GlobalAveragePooling2D()(x)))
    model.compile("adam", tf_keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def build(name: str) -> Any:
    if "Keras 2" in name:
        return _resnet_in_keras_2()
    import keras
    import tensorflow as tf
    from keras import layers

    from hvdtrain import Task
    from hvdtrain.recipes import load_recipe

    class Contrastive(keras.Sequential):
        def train_step(self, batch: tuple) -> dict:
            with tf.GradientTape() as tape:
                first, second = (self(each, training=True) for each in (batch[0], batch[0][:, :, ::-1]))
                pairs = tf.matmul(first, second, transpose_b=True)
                loss = self.compute_loss(y=tf.range(tf.shape(pairs)[0]), y_pred=pairs)
            self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
            return {"contrast": loss}

    def convolutions(*widths: int) -> list:
        stack = [layers.Conv2D(width, 3, 2, "same", activation="relu") for width in widths]
        return [*stack, layers.GlobalAveragePooling2D()]

    kind, metrics = name.partition(",")[0], None
    if kind == "photos":
        model = keras.Sequential(
            [keras.Input((96, 96, 3)), layers.Rescaling(1 / 255), *convolutions(8, 16), layers.Dense(2)]
        )
    elif kind == "contrastive":
        model = Contrastive([keras.Input((32, 32, 3)), *convolutions(64, 128, 128), layers.Dense(64)])
    elif "AUC" in name:
        model = keras.Sequential([keras.Input((20,)), layers.Dense(64, "relu"), layers.Dense(1, "sigmoid")])
        model.compile("adam", "binary_crossentropy", metrics=[keras.metrics.AUC(), keras.metrics.Precision()])
        return model
    elif kind == "dense":
        model = keras.Sequential([keras.Input((20,)), layers.Dense(64, "relu"), layers.Dense(10)])
        metrics = ["accuracy", "sparse_top_k_categorical_accuracy", "sparse_categorical_crossentropy"]
    elif kind == "large":  # 100 MB of weights
        model = keras.Sequential([keras.Input((20,)), *(layers.Dense(2500, "relu") for _ in range(5))])
    elif kind == "lstm":
        stack = [layers.Embedding(96, 64), layers.LSTM(256, return_sequences=True), layers.Dense(96)]
        model = keras.Sequential([keras.Input((48,), dtype="int32"), *stack])
    elif kind == "transformer":  # The example's blocks.
        x = layers.Embedding(96, 64)(tokens := keras.Input((48,), dtype="int32"))
        for _ in range(2):
            normed = layers.LayerNormalization()(x)
            x += layers.MultiHeadAttention(4, 16)(normed, normed, use_causal_mask=True)
            x += layers.Dense(64)(layers.Dense(256, "gelu")(layers.LayerNormalization()(x)))
        model = keras.Model(tokens, layers.Dense(96)(layers.LayerNormalization()(x)))
    else:
        model = load_recipe("resnet").build(Task(num_classes=10, image_size=32, depth=20))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("adam", loss, metrics=metrics, steps_per_execution=10 if "10 steps" in name else 1)
    return model
