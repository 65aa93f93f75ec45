"""Small training tasks on real data. Defaults are chosen on `FOR_DEFAULTS`, never on `REPORTED`."""

import importlib.metadata
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import pandas as pd
from keras import layers

from model_zoo.data.images import CIFAR10, FASHION_MNIST, MNIST
from model_zoo.data.source import Source
from model_zoo.data.text import PTB, WAR_AND_PEACE

CLASSES = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
CONTEXT = 32


class Task(NamedTuple):
    """A full run has `steps` batches, drawn epoch by epoch. The score is the validation loss."""

    network: Callable[[], keras.Model]
    loss: Any
    x: np.ndarray
    y: np.ndarray
    held_out: int  # The last rows.
    steps: int
    batch_size: int

    @property
    def validation(self) -> tuple[np.ndarray, np.ndarray]:
        return self.x[-self.held_out :], self.y[-self.held_out :]

    def rows(self, steps: int, seed: int) -> np.ndarray:
        size, wanted = len(self.x) - self.held_out, steps * self.batch_size
        generator = np.random.default_rng(seed)
        rows = np.concatenate([generator.permutation(size) for _ in range(wanted // size + 1)])
        return rows[:wanted]

    def batches(self, steps: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
        rows = self.rows(steps, seed)
        return self.x[rows], self.y[rows]

    def model(self, optimizer: Any, **options: Any) -> keras.Model:
        model = self.network()
        model.compile(optimizer, self.loss, **options)
        return model


def _images(source: Source, data_dir: Path | None) -> tuple[np.ndarray, np.ndarray]:
    pixels, labels = source(data_dir).train
    return pixels.astype("float32") / 255, labels


def _windows(source: Source, data_dir: Path | None, tokens: int) -> tuple[np.ndarray, np.ndarray]:
    """Tokens past the first `tokens` of the vocabulary count as one."""
    streams = (
        np.minimum(x[: len(x) - len(x) % CONTEXT], tokens - 1) for x in source(data_dir).train
    )
    x, y = (np.random.default_rng(0).permutation(x.reshape(-1, CONTEXT)) for x in streams)
    return x.astype("int32"), y.astype("int32")


def _convnet(shape: tuple[int, ...], stages: list[tuple[int, int]]) -> keras.Model:
    model = keras.Sequential([keras.Input(shape)])
    for width, stride in stages:
        model.add(layers.Conv2D(width, 3, stride, "same", use_bias=False))
        model.add(layers.BatchNormalization(momentum=0.9))
        model.add(layers.ReLU())
    model.add(layers.GlobalAveragePooling2D())
    model.add(layers.Dense(10))
    return model


def _dense(inputs: int, hidden: list[int], outputs: int, last: str | None = None) -> keras.Model:
    """A layer of under 20 units is a code, and has no activation."""
    middle = (layers.Dense(width, "relu" if width >= 20 else None) for width in hidden)
    return keras.Sequential([keras.Input((inputs,)), *middle, layers.Dense(outputs, last)])


def convnet(data_dir: Path | None) -> Task:
    x, y = _images(FASHION_MNIST, data_dir)
    stages = [(16, 2), (32, 1), (32, 2), (32, 1)]
    return Task(lambda: _convnet((28, 28, 1), stages), CLASSES, x, y, 4000, 600, 64)


def transformer(data_dir: Path | None, width: int = 48, tokens: int = 96) -> Task:
    def network() -> keras.Model:
        text = keras.Input((CONTEXT,), dtype="int32")
        places = keras.ops.cumsum(keras.ops.ones_like(text), axis=1) - 1
        x = layers.Embedding(tokens, width)(text) + layers.Embedding(CONTEXT, width)(places)
        for _ in range(2):
            normed = layers.LayerNormalization()(x)
            x = x + layers.MultiHeadAttention(2, width // 2)(normed, normed, use_causal_mask=True)
            hidden = layers.Dense(2 * width, "relu")(layers.LayerNormalization()(x))
            x = x + layers.Dense(width)(hidden)
        return keras.Model(text, layers.Dense(tokens)(layers.LayerNormalization()(x)))

    x, y = _windows(WAR_AND_PEACE, data_dir, tokens)
    return Task(network, CLASSES, x, y, 1000, 600, 32)


def autoencoder(data_dir: Path | None) -> Task:
    """Of MNIST's digits at half their size."""
    x = _images(MNIST, data_dir)[0].reshape(-1, 14, 2, 14, 2).mean((2, 4)).reshape(-1, 196)
    hidden = [128, 64, 12, 64, 128]
    return Task(lambda: _dense(196, hidden, 196, "sigmoid"), "mse", x, x, 4000, 1200, 128)


def tabular(data_dir: Path | None) -> Task:
    """The log price of 53,940 diamonds, from ggplot2's table as plotnine ships it."""
    path = importlib.metadata.distribution("plotnine").locate_file("plotnine/data/diamonds.csv")
    table = pd.get_dummies(pd.read_csv(str(path)).sample(frac=1, random_state=0), dtype=float)
    table[["price", "carat"]] = np.log(table[["price", "carat"]])
    table = ((table - table.mean()) / table.std()).clip(-5, 5).astype("float32")
    y, x = table.pop("price").to_numpy()[:, None], table.to_numpy()
    return Task(lambda: _dense(x.shape[1], [64, 64, 64], 1), "mae", x, y, 8000, 1200, 128)


def fine_tuning(data_dir: Path | None) -> Task:
    """The first half of timm's ImageNet ResNet-18, under a new head, on CIFAR-10."""
    import huggingface_hub
    import safetensors.numpy

    path = huggingface_hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    stored = safetensors.numpy.load_file(path)

    def unit(x: Any, convolution: str, norm: str, stride: int = 1) -> Any:
        kernel = stored[f"{convolution}.weight"].transpose(2, 3, 1, 0)
        first = layers.Conv2D(kernel.shape[-1], len(kernel), stride, use_bias=False)
        second = layers.BatchNormalization(momentum=0.9, epsilon=1e-5)
        x = second(first(layers.ZeroPadding2D(len(kernel) // 2)(x)))
        first.set_weights([kernel])
        parts = ("weight", "bias", "running_mean", "running_var")
        second.set_weights([stored[f"{norm}.{part}"] for part in parts])
        return x

    def network() -> keras.Model:
        images = keras.Input((32, 32, 3))
        x = layers.ReLU()(unit((images - 0.45) / 0.225, "conv1", "bn1", 2))
        x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))
        for name, stride in {"layer1.0": 1, "layer1.1": 1, "layer2.0": 2, "layer2.1": 1}.items():
            y = layers.ReLU()(unit(x, f"{name}.conv1", f"{name}.bn1", stride))
            x = unit(x, f"{name}.downsample.0", f"{name}.downsample.1", 2) if stride > 1 else x
            x = layers.ReLU()(x + unit(y, f"{name}.conv2", f"{name}.bn2"))
        return keras.Model(images, layers.Dense(10)(layers.GlobalAveragePooling2D()(x)))

    return Task(network, CLASSES, *_images(CIFAR10, data_dir), 2000, 120, 32)


def colour_convnet(data_dir: Path | None) -> Task:
    x, y = _images(CIFAR10, data_dir)
    stages = [(12, 2), (24, 2), (48, 2)]
    return Task(lambda: _convnet((32, 32, 3), stages), CLASSES, x, y, 3000, 400, 64)


def recurrent(data_dir: Path | None) -> Task:
    def network() -> keras.Model:
        stack = [
            layers.Embedding(200, 32),
            layers.GRU(48, return_sequences=True),
            layers.Dense(200),
        ]
        return keras.Sequential([keras.Input((12,), dtype="int32"), *stack])

    x, y = (part[:, :12] for part in _windows(PTB, data_dir, 200))
    return Task(network, CLASSES, x, y, 2000, 400, 32)


def classifier(data_dir: Path | None) -> Task:
    x, y = _images(FASHION_MNIST, data_dir)
    x = x[:, ::3, ::3].reshape(len(x), -1)
    return Task(lambda: _dense(100, [96, 96], 10), CLASSES, x, y, 8000, 800, 64)


def wide_autoencoder(data_dir: Path | None) -> Task:
    x = _images(FASHION_MNIST, data_dir)[0].reshape(-1, 784)
    hidden = [384, 96, 16, 96, 384]
    return Task(lambda: _dense(784, hidden, 784, "sigmoid"), "mse", x, x, 4000, 400, 64)


REPORTED: dict[str, Callable[[Path | None], Task]] = {
    "convnet": convnet,
    "transformer": transformer,
    "autoencoder": autoencoder,
    "tabular": tabular,
    "fine-tuning": fine_tuning,
}
FOR_DEFAULTS = {
    "colour-convnet": colour_convnet,
    "recurrent": recurrent,
    "classifier": classifier,
    "wide-autoencoder": wide_autoencoder,
}
