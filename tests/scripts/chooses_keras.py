"""Sets TF_USE_LEGACY_KERAS before or after it imports TensorFlow, and prints which Keras it then gets."""

import json
import os
import sys

if sys.argv[1] == "after":
    import tensorflow as tf
os.environ["TF_USE_LEGACY_KERAS"] = "1"

import tensorflow as tf
from tensorflow.keras.layers import Dense

print("RESULT", json.dumps([each.__module__.split(".")[0] for each in (Dense, tf.keras.layers.Dense)]))
