"""A hand-written training loop on any number of ranks, with fp16 gradients.

horovodrun -np 2 python examples/custom_loop.py
"""

import keras
import tensorflow as tf
from sklearn.datasets import load_digits

import hvdtrain.tensorflow as hvd  # was: import horovod.tensorflow as hvd

hvd.init()

digits = load_digits()
pixels, labels = (digits.data / 16).astype("float32"), digits.target
train = hvd.shard(tf.data.Dataset.from_tensor_slices((pixels[:1500], labels[:1500]))).shuffle(1500).batch(32)

model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(128, "relu"), keras.layers.Dense(10)])
optimizer = keras.optimizers.Adam(5e-3 * hvd.size() ** 0.5)
cross_entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
hvd.broadcast_variables(model.weights, root_rank=0)


@tf.function
def train_step(x, y):
    with tf.GradientTape() as tape:
        loss = cross_entropy(y, model(x, training=True))
    tape = hvd.DistributedGradientTape(tape, compression=hvd.Compression.fp16)
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    return loss


for epoch in range(8):
    loss = hvd.allreduce(tf.reduce_mean([train_step(x, y) for x, y in train]))
    hvd.check_replicas(model.trainable_weights)
    if hvd.rank() == 0:
        print(f"epoch {epoch + 1}: loss {loss:.3f}")

# Unlike training, validation does not need equal shares. So slice it by hand, which leaves no example out.
own = slice(1500 + hvd.rank(), None, hvd.size())
correct = hvd.allgather(tf.cast(tf.argmax(model(pixels[own]), axis=1) == labels[own], tf.float32))
if hvd.rank() == 0:
    print(f"validation accuracy {tf.reduce_mean(correct):.3f}")
