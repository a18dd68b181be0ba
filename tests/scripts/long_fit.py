"""An unseeded script that takes long enough to be struck. It leaves its weights in the file it is given."""

import sys
import time

import keras
import numpy as np

x = np.random.normal(size=(120, 6)).astype("float32")
layers = [keras.layers.Dense(16), keras.layers.BatchNormalization(), keras.layers.Dropout(0.1)]
model = keras.Sequential([keras.Input((6,)), *layers, keras.layers.Dense(1)])
model.compile(keras.optimizers.SGD(0.01, 0.5), "mse")
pause = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: time.sleep(float(sys.argv[2])))
model.fit(x, np.sin(x[:, :1]), 12, 12, verbose=0, callbacks=[pause])
np.save(sys.argv[1], np.concatenate([each.ravel() for each in model.get_weights()]))
