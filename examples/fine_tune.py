"""Fine-tune a pretrained ResNet-18 in two stages: a new last layer, then all layers. A rerun resumes.

horovodrun -np 2 python examples/fine_tune.py [FOLDER_OF_CLASS_FOLDERS]

The weights are timm's resnet18.a1_in1k (Wightman, Touvron and Jégou, "ResNet strikes back"; Apache 2.0).
"""

import argparse
from pathlib import Path

import keras
import tensorflow as tf
from huggingface_hub import hf_hub_download
from keras import layers
from safetensors.numpy import load_file
from sklearn.datasets import load_digits

import hvdtrain.keras as hvd

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "images", nargs="?", help="a folder with a subfolder for each class (default: scikit-learn's digits)"
)
parser.add_argument("--image-size", type=int, default=64)
parser.add_argument("--epochs", type=int, default=3, help="the maximum number of epochs in each stage")
parser.add_argument("--weights", help="a copy of the model's model.safetensors, for hosts with no internet")
parser.add_argument("--output-dir", type=Path, default="runs/fine-tune")
options = parser.parse_args()

hvd.init()
keras.utils.set_random_seed(0)

size = (options.image_size, options.image_size)
if options.images:
    train, validation = keras.utils.image_dataset_from_directory(
        options.images, image_size=size, validation_split=0.2, subset="both", seed=0, verbose=hvd.rank() == 0
    )
    classes = len(train.class_names)
else:
    digits, classes = load_digits(), 10
    images = tf.image.resize(digits.images[..., None].repeat(3, -1) * 255 / 16, size)
    pairs = tf.data.Dataset.from_tensor_slices((images, digits.target))
    train, validation = pairs.take(1500).shuffle(1500).batch(32), pairs.skip(1500).batch(32)

pretrained = load_file(options.weights or hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))


def convolve(x, convolution, norm, stride=1):
    kernel = pretrained[f"{convolution}.weight"].transpose(2, 3, 1, 0)
    pair = (
        layers.Conv2D(kernel.shape[3], len(kernel), stride, use_bias=False),
        layers.BatchNormalization(epsilon=1e-5),
    )
    x = pair[1](pair[0](layers.ZeroPadding2D(len(kernel) // 2)(x)))
    pair[0].set_weights([kernel])
    pair[1].set_weights(
        [pretrained[f"{norm}.{n}"] for n in ("weight", "bias", "running_mean", "running_var")]
    )
    return x


inputs = keras.Input((*size, 3))
x = layers.Normalization(mean=[123.7, 116.3, 103.5], variance=[58.4**2, 57.1**2, 57.4**2])(inputs)
x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D()(layers.ReLU()(convolve(x, "conv1", "bn1", 2))))
for block in (f"layer{stage}.{index}" for stage in range(1, 5) for index in range(2)):
    stride = 2 if f"{block}.downsample.0.weight" in pretrained else 1
    shortcut = x if stride == 1 else convolve(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
    x = layers.ReLU()(convolve(x, f"{block}.conv1", f"{block}.bn1", stride))
    x = layers.ReLU()(convolve(x, f"{block}.conv2", f"{block}.bn2") + shortcut)
backbone = keras.Model(inputs, layers.GlobalAveragePooling2D()(x))
model = keras.Sequential([keras.Input((*size, 3)), backbone, layers.Dense(classes, "softmax")])

hvd.distribute(model, compression="auto", output_dir=options.output_dir)
best = options.output_dir / "best.weights.h5"
callbacks = [
    keras.callbacks.EarlyStopping(patience=2, restore_best_weights=True),
    keras.callbacks.ModelCheckpoint(best, save_best_only=True, save_weights_only=True),
]
for unfrozen, rate in [(False, 3e-3), (True, 1e-4)]:
    for layer in backbone.layers:
        layer.trainable = unfrozen and not isinstance(layer, layers.BatchNormalization)
    model.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(
        train,
        epochs=options.epochs,
        verbose=2,
        validation_data=validation,
        callbacks=callbacks,
        shuffle=False,
    )

_, accuracy = model.evaluate(validation, verbose=0)
if hvd.rank() == 0:
    print(f"validation accuracy {accuracy:.3f}")
