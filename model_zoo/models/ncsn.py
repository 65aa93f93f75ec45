"""The noise conditional score network of Song and Ermon: score matching, and sampling."""

from typing import Any

import keras
import numpy as np
from keras import layers, ops

from model_zoo.losses import serializable
from model_zoo.models.noise import RandomLayer
from model_zoo.models.pixels import Augment
from model_zoo.models.refinenet import LEVELS, refinenet
from model_zoo.splits import Splits
from model_zoo.state import Rehearsal

SIGMAS = np.geomspace(1.0, 0.01, LEVELS, dtype=np.float32)


def _sigma(level: Any) -> Any:
    return ops.take(ops.convert_to_tensor(SIGMAS), level)[:, None, None, None]


@serializable
class Perturb(RandomLayer):
    """Dequantises pixels to [0, 1], then adds Gaussian noise of a level drawn for each image."""

    def call(self, pixels: Any) -> tuple[Any, Any, Any]:
        shape = ops.shape(pixels)
        clean = (pixels + keras.random.uniform(shape, seed=self.stream)) / 256
        level = keras.random.randint(shape[:1], 0, LEVELS, seed=self.stream)
        noise = keras.random.normal(shape, seed=self.stream)
        return clean + _sigma(level) * noise, level, noise


@serializable
class ScoreMatching(layers.Layer):
    """sigma^2 / 2 times the squared distance from the noise's own score, -noise / sigma."""

    def call(self, score: Any, level: Any, noise: Any) -> Any:
        return ops.sum(ops.square(_sigma(level) * score + noise), axis=(1, 2, 3)) / 2


def build(splits: Splits, batch_size: int) -> keras.Model:
    return around(refinenet())


def around(score: keras.Model) -> keras.Model:
    """From images to their losses under a score network, which must be named "score"."""
    images = keras.Input(score.output_shape[1:], dtype="uint8")
    noisy, level, noise = Perturb(dtype="float32")(Augment()(images))
    loss = ScoreMatching(dtype="float32")(score([noisy, level]), level, noise)
    return keras.Model(images, loss, name="ncsn")


def sample(
    model: keras.Model, count: int, *, batch_size: int = 100, steps: int = 100, seed: int = 0
) -> np.ndarray:
    """uint8 images by annealed Langevin dynamics, with `steps` steps at each noise level."""
    shape, random = model.input_shape[1:], np.random.default_rng(seed)
    score = Rehearsal(model, _score)
    images = np.empty((count, *shape), np.uint8)
    progress = keras.utils.Progbar(-(-count // batch_size) * LEVELS, unit_name="noise level")
    for start in range(0, count, batch_size):
        x = random.random(images[start : start + batch_size].shape, np.float32)
        for level, sigma in enumerate(SIGMAS):
            rate = 2e-5 * (sigma / SIGMAS[-1]) ** 2
            for _ in range(steps):
                drift = rate * score(x, np.full(len(x), level, np.int32))
                x = x + drift + np.sqrt(2 * rate) * random.standard_normal(x.shape, np.float32)
            progress.add(1)
        if not np.isfinite(x).all():
            raise FloatingPointError("Langevin sampling diverged: the scores are not finite.")
        images[start : start + batch_size] = np.rint(255 * x.clip(0, 1))
    return images


def _score(model: keras.Model, x: Any, level: Any) -> Any:
    return ops.cast(model.get_layer("score")([x, level]), "float32")
