"""VGG-16 for 32 x 32 images, in the two forms that the papers use."""

from collections.abc import Callable
from typing import Any

import keras
from keras import layers

from model_zoo.models.blocks import batch_norm, convolution, logits, norm_relu
from model_zoo.models.pixels import standardised
from model_zoo.splits import Splits

# (width, convolutions)
STAGES = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))


def vgg16(splits: Splits, batch_size: int) -> keras.Model:
    """Demon's, for CIFAR-100: ReLU before batch norm."""
    return _vgg(splits, 100, lambda x: batch_norm(layers.ReLU()(x)), l2=5e-4, shift=4)


def vgg_bn(splits: Splits, batch_size: int) -> keras.Model:
    """Wilson's, for CIFAR-10: batch norm before ReLU, and flips as the only augmentation."""
    return _vgg(splits, 10, norm_relu, l2=5e-4 / 2, shift=0)


def _vgg(
    splits: Splits, classes: int, activate: Callable[[Any], Any], l2: float, shift: int
) -> keras.Model:
    images, x = standardised(splits, shift)
    for width, depth in STAGES:
        x = activate(convolution(x, width, l2))
        for _ in range(depth - 1):
            x = layers.Dropout(0.3 if width == 64 else 0.4)(x)
            x = activate(convolution(x, width, l2))
        x = layers.MaxPooling2D()(x)
    penalty = keras.regularizers.L2(l2)
    x = layers.Dropout(0.5)(layers.Flatten()(x))
    x = layers.Dropout(0.5)(activate(layers.Dense(512, kernel_regularizer=penalty)(x)))
    return keras.Model(images, logits(x, classes, kernel_regularizer=penalty), name="vgg16")
