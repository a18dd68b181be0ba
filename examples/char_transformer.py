"""A character-level transformer, on Python's own help topics or on any text file. It is plain Keras.

hvdtrain run -np 2 -q 2 --output-dir runs/char-transformer examples/char_transformer.py
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import keras
import numpy as np
from keras import layers

CONTEXT, WIDTH, HEADS, BLOCKS, BATCH = 48, 64, 4, 2, 32

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", nargs="?", type=Path, help="a UTF-8 file")
parser.add_argument("--epochs", type=int, default=4)
options = parser.parse_args()

text = options.text.read_text("utf-8") if options.text else "\n".join(topics.values())
if len(text) < (least := 10 * (CONTEXT + 1)):
    parser.error(f"{options.text} has fewer than {least} characters")
alphabet, tokens = np.unique(list(text), return_inverse=True)
rows = tokens[: len(tokens) // (CONTEXT + 1) * (CONTEXT + 1)].reshape(-1, CONTEXT + 1)


@keras.saving.register_keras_serializable()
class AddPosition(layers.Layer):
    def build(self, shape):
        self.table = self.add_weight(shape[1:], "random_normal")

    def call(self, inputs):
        return inputs + self.table[: keras.ops.shape(inputs)[1]]


inputs = keras.Input((CONTEXT,), dtype="int32")
x = AddPosition()(layers.Embedding(len(alphabet), WIDTH)(inputs))
for _ in range(BLOCKS):
    normed = layers.LayerNormalization()(x)
    x += layers.MultiHeadAttention(HEADS, WIDTH // HEADS)(normed, normed, use_causal_mask=True)
    x += layers.Dense(WIDTH)(layers.Dense(4 * WIDTH, "gelu")(layers.LayerNormalization()(x)))
model = keras.Model(inputs, layers.Dense(len(alphabet))(layers.LayerNormalization()(x)))

steps = options.epochs * int(np.ceil(0.9 * len(rows) / BATCH))
rate = keras.optimizers.schedules.CosineDecay(
    0.0, 0.95 * steps, warmup_target=4e-3, warmup_steps=0.05 * steps
)
model.compile(
    keras.optimizers.AdamW(rate, weight_decay=0.01),
    keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    metrics=["accuracy"],
)
history = model.fit(rows[:, :-1], rows[:, 1:], BATCH, options.epochs, verbose=2, validation_split=0.1).history

print(f"validation accuracy {history['val_accuracy'][-1]:.3f}")
