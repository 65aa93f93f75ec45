"""The capsule network of Sabour, Frosst and Hinton, with routing by agreement."""

from typing import Any

import keras
from keras import layers, ops

from model_zoo import scoring
from model_zoo.losses import serializable
from model_zoo.models.blocks import one_hot
from model_zoo.models.pixels import Augment
from model_zoo.splits import Split, Splits

CLASSES = 10
WIDTH = 16
ROUTINGS = 3


def length(vectors: Any) -> Any:
    # The small term keeps the gradient finite at the zero vector.
    return ops.sqrt(ops.sum(ops.square(vectors), axis=-1) + 1e-12)


def squash(vectors: Any) -> Any:
    """Keeps the direction, and turns a length n into n^2 / (1 + n^2)."""
    norm = length(vectors)[..., None]
    return vectors * (norm / (1 + ops.square(norm)))


@serializable
class ClassCapsules(layers.Layer):
    """Squashes the primary capsules, and routes each to the classes that agree with its vote."""

    def build(self, shape: tuple[int, ...]) -> None:
        self.kernel = self.add_weight(
            shape=(*shape[1:], CLASSES, WIDTH),
            initializer=keras.initializers.TruncatedNormal(stddev=0.1),
            name="kernel",
        )

    def call(self, primary: Any) -> Any:
        votes = ops.einsum("bid,idjk->bjik", squash(primary), self.kernel)
        agreement = ops.zeros_like(votes[..., 0])
        for routing in range(ROUTINGS):
            coupling = ops.softmax(agreement, axis=1)
            capsules = squash(ops.einsum("bji,bjik->bjk", coupling, votes))
            if routing < ROUTINGS - 1:
                agreement = agreement + ops.einsum("bjk,bjik->bji", capsules, votes)
        return capsules


@serializable
class KeepLabelled(layers.Layer):
    """The decoder's input: all capsules in a row, with those of the other classes zeroed."""

    def call(self, capsules: Any, labels: Any) -> Any:
        present = one_hot(labels, CLASSES, dtype=capsules.dtype)
        return ops.reshape(capsules * present[..., None], (-1, CLASSES * WIDTH))


@serializable
class CapsuleLoss(layers.Layer):
    """Margin loss summed over classes, plus 0.0005 x squared error summed over pixels."""

    def call(self, capsules: Any, labels: Any, pixels: Any, reconstruction: Any) -> Any:
        present, lengths = one_hot(labels, CLASSES, dtype=capsules.dtype), length(capsules)
        too_short, too_long = ops.relu(0.9 - lengths), ops.relu(lengths - 0.1)
        margin = present * ops.square(too_short) + 0.5 * (1 - present) * ops.square(too_long)
        error = ops.square(reconstruction - pixels)
        return ops.sum(margin, axis=1) + 0.0005 * ops.sum(error, axis=1)


def build(splits: Splits, batch_size: int) -> keras.Model:
    """From images and labels to losses. The layer "encoder" maps [0, 1] pixels to capsules."""
    encoder = [
        keras.Input((28, 28, 1)),
        layers.Conv2D(256, 9, activation="relu"),
        layers.Conv2D(32 * 8, 9, strides=2),
        layers.Reshape((-1, 8)),
        ClassCapsules(dtype="float32"),
    ]
    images = keras.Input((28, 28, 1), dtype="uint8", name="image")
    labels = keras.Input((), dtype="int32", name="label")
    pixels = layers.Rescaling(1 / 255, name="scale")(Augment(shift=2, flip=False)(images))
    capsules = keras.Sequential(encoder, name="encoder")(pixels)
    x = KeepLabelled()(capsules, labels)
    for width, activation in ((512, "relu"), (1024, "relu"), (784, "sigmoid")):
        x = layers.Dense(width, activation=activation)(x)
    loss = CapsuleLoss(dtype="float32")(capsules, labels, layers.Flatten()(pixels), x)
    return keras.Model({"image": images, "label": labels}, loss, name="capsnet")


def error_percent(model: keras.Model, split: Split) -> float:
    return scoring.error_percent(model, split, _class_scores)


def _class_scores(model: keras.Model, x: Any, y: Any) -> Any:
    return length(model.get_layer("encoder")(model.get_layer("scale")(x["image"])))
