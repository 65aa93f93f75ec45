"""Song and Ermon's score network: a dilated RefineNet, conditioned on the noise level."""

from typing import Any

import keras
import numpy as np
from keras import initializers, layers, ops

from model_zoo.losses import serializable
from model_zoo.models.blocks import one_hot

LEVELS = 10


@serializable
class InstanceNormPlus(layers.Layer):
    """Instance normalisation that adds each channel's relative mean back, per noise level."""

    def build(self, x_shape: tuple[int, ...], level_shape: tuple[int, ...]) -> None:
        shape = (LEVELS, x_shape[-1])
        self.gain = self.add_weight(shape=shape, initializer=initializers.RandomNormal(1, 0.02))
        self.blend = self.add_weight(shape=shape, initializer=initializers.RandomNormal(1, 0.02))
        self.offset = self.add_weight(shape=shape, initializer="zeros")

    def call(self, x: Any, level: Any) -> Any:
        # A product, not a look-up, so that these small tables get dense gradients.
        chosen = one_hot(level, LEVELS, dtype=x.dtype)
        gain, blend, offset = (
            ops.matmul(chosen, table)[:, None, None]
            for table in (self.gain, self.blend, self.offset)
        )
        mean = ops.mean(x, axis=(1, 2), keepdims=True)
        centred = x - mean
        scale = ops.rsqrt(ops.mean(ops.square(centred), axis=(1, 2), keepdims=True) + 1e-5)
        relative = mean - ops.mean(mean, axis=-1, keepdims=True)
        spread = ops.sum(ops.square(relative), axis=-1, keepdims=True) / (x.shape[-1] - 1)
        relative = relative * ops.rsqrt(spread + 1e-5)
        return centred * (gain * scale) + (gain * blend * relative + offset)

    def compute_output_shape(self, x_shape: Any, level_shape: Any) -> Any:
        return x_shape


@serializable
class DoubleSize(layers.Layer):
    """Bilinear upsampling of a square with its corners aligned, which Keras's resize lacks."""

    def call(self, x: Any) -> Any:
        side = x.shape[1]
        distance = np.linspace(0, side - 1, 2 * side)[:, None] - np.arange(side)
        weights = ops.convert_to_tensor(np.maximum(1 - abs(distance), 0), self.compute_dtype)
        return ops.einsum("ih,bhwc->biwc", weights, ops.einsum("jw,bhwc->bhjc", weights, x))


def refinenet(filters: int = 128, side: int = 32) -> keras.Model:
    """From [images in [0, 1], noise levels] to the gradient of the log density."""
    images, level = keras.Input((side, side, 3)), keras.Input((), dtype="int32")

    def norm(x: Any) -> Any:
        return InstanceNormPlus()(x, level)

    def norm_elu(x: Any) -> Any:
        return layers.Activation("elu")(norm(x))

    def residual(x: Any, dilation: int = 1, project: bool = False) -> Any:
        """A projecting block gives 2 x `filters` channels; undilated, it halves the image too."""
        width = 2 * filters if project else x.shape[-1]
        branch = _conv(norm_elu(x), x.shape[-1], dilation=dilation)
        branch = _conv(norm_elu(branch), width, dilation=dilation)
        halve = project and dilation == 1
        if project:
            x = _conv(x, width, size=1 if halve else 3, dilation=dilation)
        x = layers.add([x, branch])
        return layers.AveragePooling2D(2)(x) if halve else x

    def adapt(x: Any, units: int) -> Any:
        for _ in range(units):
            branch = _conv(norm_elu(x), x.shape[-1], bias=False)
            x = layers.add([x, _conv(norm_elu(branch), x.shape[-1], bias=False)])
        return x

    def refine(paths: list[Any], width: int, last_units: int = 1) -> Any:
        paths = [adapt(path, 2) for path in paths]
        x = paths[0]
        if len(paths) > 1:
            fine, coarse = (_conv(norm(path), width) for path in paths)
            x = layers.add([fine, coarse if coarse.shape == fine.shape else DoubleSize()(coarse)])
        x = pooled = layers.Activation("elu")(x)
        for _ in range(2):
            # Padded by hand, because the border's zeros count in the mean.
            pooled = layers.AveragePooling2D(5, strides=1)(layers.ZeroPadding2D(2)(norm(pooled)))
            pooled = _conv(pooled, width, bias=False)
            x = layers.add([x, pooled])
        return adapt(x, last_units)

    stages = [residual(residual(_conv(layers.Rescaling(2.0, -1.0)(images), filters)))]
    for dilation in (1, 2, 4):
        stages.append(residual(residual(stages[-1], dilation, project=True), dilation))
    x = refine([stages[3]], 2 * filters)
    x = refine([stages[2], x], 2 * filters)
    x = refine([stages[1], x], filters)
    x = refine([stages[0], x], filters, last_units=3)
    return keras.Model([images, level], _conv(norm_elu(x), 3), name="score")


def _conv(x: Any, width: int, size: int = 3, dilation: int = 1, bias: bool = True) -> Any:
    bound = (size * size * x.shape[-1]) ** -0.5  # torch's default initialisation
    return layers.Conv2D(
        width,
        size,
        padding="same",
        dilation_rate=dilation,
        use_bias=bias,
        kernel_initializer=initializers.RandomUniform(-bound, bound),
        bias_initializer=initializers.RandomUniform(-bound, bound),
    )(x)
