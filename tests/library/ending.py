"""A user's script with no callbacks but the one that the case needs. The argument says how it ends."""

import signal
import sys

import keras
import tensorflow as tf

import hvdtrain.keras as hvd
from tests.library.models import X, Y, dense_model

hvd.init(stall_timeout=float(sys.argv[2]) if sys.argv[2:] else 300)
# Scripts choose their GPU after init, which needs TensorFlow not to have started.
tf.config.threading.set_intra_op_parallelism_threads(3)
case, last = sys.argv[1], hvd.rank() == hvd.size() - 1


def misbehave(batch, logs):
    if last and batch == 2:
        if case == "raise":
            raise ZeroDivisionError("the script's own mistake")
        if case == "signal":
            signal.raise_signal(signal.SIGTERM)
        if case == "hang":
            signal.pause()
        if case == "astray":
            hvd.barrier()


callbacks = [keras.callbacks.LambdaCallback(on_train_batch_begin=misbehave)]
if case in ("signal", "hang", "finish"):
    callbacks.append(hvd.callbacks.CheckpointCallback("run"))
rows = slice(hvd.rank(), hvd.rank() + (16 if last and case == "short" else 24))
model = dense_model(0, keras.layers.BatchNormalization())
model.compile(
    hvd.DistributedOptimizer(keras.optimizers.SGD(), compression=hvd.Compression.quantized(8)), "mse"
)
if case == "astray":
    hvd.distribute(model).fit(X, Y, 8, verbose=0, callbacks=callbacks)
model.fit(X[rows], Y[rows], 4, verbose=0, callbacks=callbacks)
print(f"took {int(model.optimizer.iterations)} steps")
