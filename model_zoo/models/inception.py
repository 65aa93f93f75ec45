"""NCSN's final step: samples, a picture of them, and their Inception score."""

import math
import os
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from model_zoo import catalog, scoring
from model_zoo.models import ncsn
from model_zoo.problem import check_count
from model_zoo.splits import DataError, Splits

GRID_SIDE = 10
PARTS = 10


class SampleAndScore:
    """Writes samples.npy and samples.png, and returns the Inception score and its spread.

    Args:
        samples: How many images to draw; 0 skips the step.
        classifier: A Keras file whose model maps pixels from 0 to 255 to logits or
            probabilities. The default is Keras's InceptionV3, which is downloaded.
        batch_size: How many images to draw at once.
        steps: Langevin steps at each noise level.
        seed: Fixes the samples.
    """

    def __init__(
        self,
        *,
        samples: int = 50_000,
        classifier: str | os.PathLike[str] | None = None,
        batch_size: int = 100,
        steps: int = 100,
        seed: int = 0,
    ) -> None:
        self.samples = samples
        self.sampling = {"batch_size": batch_size, "steps": steps, "seed": seed}
        for name, value in {"samples": samples, **self.sampling}.items():
            check_count(name, value, least=0 if name in ("samples", "seed") else 1)
        if samples:
            self.classifier = inception_v3() if classifier is None else _from_file(classifier)

    def __call__(self, model: keras.Model, splits: Splits, out_dir: Path) -> dict[str, float]:
        if not self.samples:
            return {}
        out_dir.mkdir(parents=True, exist_ok=True)
        images = ncsn.sample(model, self.samples, **self.sampling)
        np.save(out_dir / "samples.npy", images)
        keras.utils.save_img(out_dir / "samples.png", grid(images), scale=False)
        mean, spread = inception_score(class_probabilities(self.classifier, images))
        return {"inception_score": mean, "inception_score_std": spread}


def inception_v3() -> keras.Model:
    try:
        network = keras.applications.InceptionV3(weights="imagenet")
    except Exception as error:  # Keras reports a failed download as a bare Exception.
        raise DataError(
            f"Cannot get InceptionV3's weights: {error}\nPut that file in ~/.keras/models,"
            " or pass classifier=FILE.keras, or samples=0 to skip the Inception score."
        ) from error
    return keras.Sequential([keras.Input((299, 299, 3)), layers.Rescaling(1 / 127.5, -1), network])


def _from_file(path: str | os.PathLike[str]) -> keras.Model:
    try:
        classifier = catalog.load_model(Path(path).expanduser(), compile=False)
        class_probabilities(classifier, np.zeros((1, 32, 32, 3), np.uint8))
    except (OSError, ValueError, TypeError) as error:
        raise DataError(f"Cannot use {path} as a classifier of colour images: {error}") from error
    return classifier


def class_probabilities(classifier: keras.Model, images: np.ndarray) -> np.ndarray:
    scores = scoring.per_example(classifier, (images, images[:, 0, 0]), _classify)
    if scores.ndim != 2 or scores.shape[1] < 2:
        raise ValueError(f"it outputs the shape {scores.shape[1:]}, not a score for each class")
    if scores.min() >= 0 and np.allclose(scores.sum(axis=1), 1, atol=1e-2):
        return scores
    return ops.convert_to_numpy(ops.softmax(scores))


def _classify(classifier: keras.Model, images: Any, unused: Any) -> Any:
    pixels, size = ops.cast(images, "float32"), classifier.input_shape[1:3]
    if len(size) == 2 and None not in size:
        pixels = ops.image.resize(pixels, size)
    return ops.cast(classifier(pixels, training=False), "float32")


def inception_score(probabilities: np.ndarray) -> tuple[float, float]:
    """The mean and deviation of exp(E KL(p(y|x) || p(y))) over up to 10 parts of 100 or more."""
    scores = []
    for part in np.array_split(probabilities, min(max(len(probabilities) // 100, 1), PARTS)):
        p = np.maximum(part.astype(np.float64), 1e-300)
        scores.append(np.exp(np.mean(np.sum(p * np.log(p / p.mean(axis=0)), axis=1))))
    return float(np.mean(scores)), float(np.std(scores))


def grid(images: np.ndarray) -> np.ndarray:
    """The first images as one square picture."""
    side = min(math.isqrt(len(images)), GRID_SIDE)
    return np.vstack([np.hstack(list(row)) for row in np.split(images[: side * side], side)])
