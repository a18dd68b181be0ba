"""A GAN with a hand-written training loop. `hvdtrain run` divides its `tf.function` among the ranks.

hvdtrain run -np 2 examples/gan_loop.py
"""

import keras
import tensorflow as tf
from keras import layers
from sklearn.datasets import load_digits

BATCH, NOISE = 128, 16

digits = tf.constant(load_digits().images[..., None] / 16, tf.float32)
data = tf.data.Dataset.from_tensor_slices(digits).shuffle(len(digits)).batch(BATCH, drop_remainder=True)

generator = keras.Sequential(
    [
        keras.Input((NOISE,)),
        layers.Dense(4 * 4 * 32, use_bias=False),
        layers.BatchNormalization(momentum=0.9),
        layers.ReLU(),
        layers.Reshape((4, 4, 32)),
        layers.Conv2DTranspose(32, 4, 2, "same", activation="relu"),
        layers.Conv2D(1, 3, padding="same", activation="sigmoid"),
    ]
)
discriminator = keras.Sequential(
    [
        keras.Input((8, 8, 1)),
        layers.Conv2D(16, 3, padding="same", activation="elu"),
        layers.Conv2D(32, 4, 2, "same", activation="elu"),
        layers.Flatten(),
        layers.Dense(64, "elu"),
        layers.Dense(1),
    ]
)
optimizers = {model: keras.optimizers.Adam(1e-3, 0.5) for model in (generator, discriminator)}


@tf.function
def train_step(images):
    with tf.GradientTape(persistent=True) as tape:
        fake = discriminator(generator(tf.random.normal([BATCH, NOISE]), training=True))
        real = discriminator(images)
        losses = {
            generator: tf.reduce_mean(tf.nn.softplus(-fake)),
            discriminator: tf.reduce_mean(tf.nn.softplus(fake) + tf.nn.softplus(-real)),
        }
    gradients = {model: tape.gradient(loss, model.trainable_weights) for model, loss in losses.items()}
    for model, optimizer in optimizers.items():
        optimizer.apply(gradients[model], model.trainable_weights)


def report(epoch):
    """Print the mean distance from a generated image to the nearest real one."""
    drawn = generator(tf.random.normal([64, NOISE]))
    distances = tf.norm(tf.reshape(drawn[:, None] - digits, [64, len(digits), -1]), axis=2)
    print(f"epoch {epoch}: distance to a real digit {tf.reduce_mean(tf.reduce_min(distances, 1)):.2f}")


report(0)
for epoch in range(1, 21):
    for images in data:
        train_step(images)
    if epoch % 5 == 0:
        report(epoch)
