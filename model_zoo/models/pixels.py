"""From uint8 images to a network's input, on the device."""

from typing import Any

import keras
import numpy as np
from keras import layers, ops

from model_zoo.losses import serializable
from model_zoo.models.noise import RandomLayer
from model_zoo.splits import Splits

# Enough training images to measure each colour's mean and variance on.
_SAMPLE = 1000


@serializable
class Augment(RandomLayer):
    """Casts to float. In training, also moves each image by up to `shift` pixels, and flips half.

    Pixels that move into the frame are black. The whole batch takes one gather.
    """

    def __init__(self, shift: int = 0, flip: bool = True, **layer_arguments: Any) -> None:
        super().__init__(**layer_arguments)
        self.shift, self.flip = shift, flip

    def call(self, images: Any, training: bool = False) -> Any:
        images = ops.cast(images, self.compute_dtype)
        if not training:
            return images
        count, (height, width, channels) = ops.shape(images)[0], images.shape[1:]
        rows, columns = ops.arange(height)[None, :, None], ops.arange(width)[None, None, :]

        def draw(choices: int) -> Any:
            return keras.random.randint((count, 1, 1), 0, choices, seed=self.stream)

        if self.flip:
            columns = ops.where(draw(2) == 1, width - 1 - columns, columns)
        margin = 2 * self.shift
        rows = rows + draw(margin + 1) + (height + margin) * ops.arange(count)[:, None, None]
        source = rows * (width + margin) + columns + draw(margin + 1)
        padded = ops.pad(images, [[0, 0], [self.shift] * 2, [self.shift] * 2, [0, 0]])
        return ops.take(ops.reshape(padded, (-1, channels)), source, axis=0)

    def compute_output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape


def standardised(splits: Splits, shift: int) -> tuple[keras.KerasTensor, keras.KerasTensor]:
    """A model's input, and the same augmented and scaled by the training images' statistics."""
    sample = splits.train[0][:_SAMPLE]
    colours = np.moveaxis(sample, -1, 0)
    scale = layers.Normalization(
        mean=[float(colour.mean()) for colour in colours],
        variance=[float(colour.var()) for colour in colours],
    )
    images = keras.Input(sample.shape[1:], dtype="uint8")
    return images, scale(Augment(shift)(images))
