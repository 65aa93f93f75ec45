"""The residual networks of He et al., and the wide one of Zagoruyko and Komodakis."""

import keras
from keras import layers

from model_zoo.models.blocks import batch_norm, convolution, logits, norm_relu
from model_zoo.models.pixels import standardised
from model_zoo.splits import Splits


def resnet20(splits: Splits, batch_size: int) -> keras.Model:
    return _resnet(splits, blocks=3, classes=10)


def resnet56(splits: Splits, batch_size: int) -> keras.Model:
    return _resnet(splits, blocks=9, classes=200)


def _resnet(splits: Splits, blocks: int, classes: int, l2: float = 1e-4) -> keras.Model:
    images, x = standardised(splits, shift=4)
    x = norm_relu(convolution(x, 16, l2))
    for width in (16, 32, 64):
        for _ in range(blocks):
            strides = 1 if x.shape[-1] == width else 2
            branch = norm_relu(convolution(x, width, l2, strides=strides))
            branch = batch_norm(convolution(branch, width, l2))
            if strides > 1:
                x = convolution(x, width, l2, size=1, strides=strides)
            x = layers.ReLU()(layers.add([x, branch]))
    scores = logits(layers.GlobalAveragePooling2D()(x), classes, kernel_initializer="he_normal")
    return keras.Model(images, scores, name=f"resnet{6 * blocks + 2}")


def wide_resnet(splits: Splits, batch_size: int, l2: float = 5e-4 / 2) -> keras.Model:
    """WRN-16-8, with pre-activation blocks."""
    images, x = standardised(splits, shift=4)
    x = convolution(x, 16, l2, use_bias=False)
    for width, strides in ((128, 1), (128, 1), (256, 2), (256, 1), (512, 2), (512, 1)):
        active = norm_relu(x)
        if x.shape[-1] != width:
            x = convolution(active, width, l2, size=1, strides=strides, use_bias=False)
        branch = norm_relu(convolution(active, width, l2, strides=strides, use_bias=False))
        x = layers.add([x, convolution(branch, width, l2, use_bias=False)])
    x = layers.GlobalAveragePooling2D()(norm_relu(x))
    scores = logits(x, 10, kernel_regularizer=keras.regularizers.L2(l2))
    return keras.Model(images, scores, name="wrn16_8")
