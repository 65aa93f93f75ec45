"""The variational autoencoder of Kingma and Welling, with a latent space of size 2."""

from typing import Any

import keras
from keras import layers, ops

from model_zoo import scoring
from model_zoo.losses import serializable
from model_zoo.models.noise import RandomLayer
from model_zoo.splits import Split, Splits

WIDTHS = (512, 256, 128)
LATENT = 2


@serializable
class SampleLatent(RandomLayer):
    """Draws from the posterior, in evaluation too: the metric is the sampled bound."""

    def call(self, mean: Any, log_variance: Any) -> Any:
        noise = keras.random.normal(ops.shape(mean), dtype=mean.dtype, seed=self.stream)
        return mean + ops.exp(log_variance / 2) * noise


@serializable
class NegativeElbo(layers.Layer):
    """Cross-entropy summed over pixels, plus the posterior's divergence from N(0, I)."""

    def call(self, pixels: Any, logits: Any, mean: Any, log_variance: Any) -> Any:
        cross_entropy = ops.binary_crossentropy(pixels, logits, from_logits=True)
        divergence = (ops.square(mean) + ops.exp(log_variance) - log_variance - 1) / 2
        return ops.sum(cross_entropy, axis=1) + ops.sum(divergence, axis=1)


def build(splits: Splits, batch_size: int) -> keras.Model:
    """From images to their losses. The layer "decoder" maps latent points to pixel logits."""
    images = keras.Input((28, 28, 1), dtype="uint8")
    x = pixels = layers.Flatten()(layers.Rescaling(1 / 255)(images))
    for width in WIDTHS:
        x = layers.Dense(width, activation="relu")(x)
    mean = layers.Dense(LATENT, name="mean")(x)
    log_variance = layers.Dense(LATENT, name="log_variance")(x)
    hidden = [layers.Dense(width, activation="relu") for width in reversed(WIDTHS)]
    decoder = keras.Sequential([keras.Input((LATENT,)), *hidden, layers.Dense(784)], name="decoder")
    logits = decoder(SampleLatent()(mean, log_variance))
    loss = NegativeElbo(dtype="float32")(pixels, logits, mean, log_variance)
    return keras.Model(images, loss, name="vae")


def mean_loss(model: keras.Model, split: Split) -> float:
    """The model is so small that most of a batch of 100 would be the cost of the call."""
    return scoring.mean_output(model, split, batch_size=1000)
