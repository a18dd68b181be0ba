"""`model.fit` on any number of ranks, with 4-bit gradients. Run it again, and it resumes.

horovodrun -np 2 python examples/keras_fit.py
"""

import keras
from keras import layers
from sklearn.datasets import load_digits

import hvdtrain.keras as hvd  # was: import horovod.tensorflow.keras as hvd

hvd.init()

digits = load_digits()
images, labels = (digits.images[..., None] / 16).astype("float32"), digits.target
train, validation = hvd.shard((images[:1500], labels[:1500])), hvd.shard((images[1500:], labels[1500:]))

model = keras.Sequential(
    [
        keras.Input((8, 8, 1)),
        layers.Conv2D(32, 3, use_bias=False),
        hvd.SyncBatchNormalization(momentum=0.9),
        layers.ReLU(),
        layers.Flatten(),
        layers.Dense(64, activation="relu"),
        layers.Dense(10, activation="softmax"),
    ]
)
rate = 0.02 * hvd.size()
optimizer = keras.optimizers.SGD(rate, momentum=0.9)
optimizer = hvd.DistributedOptimizer(optimizer, compression=hvd.Compression.quantized(4))
model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])

model.fit(
    *train,
    validation_data=validation,
    batch_size=32,
    epochs=6,
    verbose=2 if hvd.rank() == 0 else 0,
    callbacks=[
        hvd.callbacks.BroadcastGlobalVariablesCallback(0),
        hvd.callbacks.MetricAverageCallback(),
        hvd.callbacks.LearningRateWarmupCallback(rate, warmup_epochs=2),
        hvd.callbacks.CheckpointCallback("runs/keras-fit"),
    ],
)

accuracy = hvd.allreduce(model.evaluate(*validation, verbose=0)[1])
if hvd.rank() == 0:
    model.save("runs/keras-fit/model.keras")
    print(f"validation accuracy {accuracy:.3f}")
