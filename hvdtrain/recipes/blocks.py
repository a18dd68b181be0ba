"""Layers that several recipes share."""

from __future__ import annotations

from hvdtrain.recipes.lazy import keras, layers

#: With Keras's default of 0.99, the moving statistics are far from usable for the first thousand steps.
BATCH_NORM_MOMENTUM = 0.9


def conv_norm(
    x: keras.KerasTensor,
    width: int,
    kernel: int | tuple[int, int],
    stride: int = 1,
    *,
    padding: str | int = "same",
    relu: bool = True,
    gamma: str = "ones",
    epsilon: float = 1e-5,
) -> keras.KerasTensor:
    """Apply a convolution without bias, batch norm and ReLU. A numeric `padding` is added on each side."""
    # With a stride, "same" pads one side only, which shifts a branch against its shortcut.
    if isinstance(padding, int):
        x, padding = (layers.ZeroPadding2D(padding)(x), "valid") if stride > 1 else (x, "same")
    x = layers.Conv2D(width, kernel, stride, padding, use_bias=False, kernel_initializer="he_normal")(x)
    x = layers.BatchNormalization(momentum=BATCH_NORM_MOMENTUM, epsilon=epsilon, gamma_initializer=gamma)(x)
    return layers.ReLU()(x) if relu else x
