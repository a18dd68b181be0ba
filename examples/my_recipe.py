"""A recipe of your own: a small separable-convolution network. It takes all of the training flags.

    horovodrun -np 2 hvdtrain train examples/my_recipe.py:recipe --dataset digits

Keras and TensorFlow are imported inside the functions, so that each rank can choose its GPU and threads
before they load, and so that --help stays quick.
"""

from hvdtrain import Recipe, Task


def build(task: Task):
    import keras
    from keras import layers

    images = keras.Input((task.image_size, task.image_size, 3))
    x = layers.Conv2D(32, 3, padding="same", activation="relu")(images)
    for width in (64, 128):
        x = layers.SeparableConv2D(width, 3, strides=2, padding="same", use_bias=False)(x)
        x = layers.ReLU()(layers.BatchNormalization(momentum=0.9)(x))
    x = layers.Dropout(task.dropout)(layers.Flatten()(x))
    return keras.Model(images, layers.Dense(task.num_classes)(x))


def preprocess(image, task: Task):
    import tensorflow as tf

    return tf.image.resize(image, (task.image_size, task.image_size)) / 127.5 - 1


def augment(image, seed, task: Task):
    import tensorflow as tf

    return tf.image.stateless_random_brightness(preprocess(image, task), 0.2, seed)


recipe = Recipe(
    name="my-recipe",
    build=build,
    preprocess=preprocess,
    augment=augment,
    reference_batch=64,
    defaults={
        "image_size": 16,
        "dropout": 0.2,
        "epochs": 8,
        "batch_size": 32,
        "optimizer": "adam",
        "learning_rate": 2e-3,
        "lr_schedule": "cosine",
    },
)
