"""A whole step of `fit` with Demon and FitHorizon, beside the stock optimizer."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras import layers

import keras_demon
from benchmarks.timing import Ratio

ROWS = 1_000_000
EPOCHS = 6


def _dense(widths: list[int]) -> list[Any]:
    return [layers.Dense(width, "relu") for width in widths]


# The layers, the input's width, the batch size and the steps in an epoch.
MODELS: dict[str, tuple[Callable[[], list[Any]], int, int, int]] = {
    "autoencoder": (lambda: _dense([512, 256, 128, 2, 128, 256, 512, 784]), 784, 100, 100),
    "deep and thin": (lambda: _dense([32] * 40), 32, 32, 100),
    "wide": (lambda: _dense([2048] * 4), 2048, 16, 10),
    "embedding": (
        lambda: [layers.Embedding(ROWS, 32), layers.Flatten(), *_dense([64])],
        16,
        64,
        10,
    ),
}


class Contender(keras.callbacks.Callback):
    """Clocks the batches of `fit` alone: around them, tf.data waits for a coarse timer."""

    def __init__(self, name: str, optimizer: Any, jit_compile: bool | str) -> None:
        super().__init__()
        make_layers, width, self._batch_size, steps = MODELS[name]
        keras.utils.set_random_seed(0)
        self._net = keras.Sequential([keras.Input((width,)), *make_layers(), layers.Dense(1)])
        self._net.compile(optimizer, "mse", jit_compile=jit_compile)
        generator, shape = np.random.default_rng(0), (self._batch_size * steps, width)
        ids = name == "embedding"
        self._x = generator.integers(ROWS, size=shape) if ids else generator.normal(size=shape)
        self._y = generator.random(shape[0])
        is_ours = isinstance(optimizer, keras_demon.Optimizer)
        self._others = [keras_demon.FitHorizon(epochs=EPOCHS)] if is_ours else []
        self._steps, self._began = steps, 0.0
        self._seconds: list[float] = []

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if batch == 0:
            self._began = time.perf_counter()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        # Only now has JAX, which runs ahead of its device, finished every step.
        self._seconds.append(time.perf_counter() - self._began)

    def epoch(self) -> None:
        callbacks = [self, *self._others]
        self._net.fit(self._x, self._y, self._batch_size, verbose=0, callbacks=callbacks)

    def step_seconds(self) -> float:
        return float(np.median(self._seconds[1:])) / self._steps


def compare() -> Iterator[Ratio]:
    backend = keras.config.backend()
    columns: dict[bool | str, str] = {"auto": backend}
    if backend == "tensorflow":
        columns[True] = "tensorflow, `jit_compile=True`"
    makers = {"Adam": keras.optimizers.Adam, "SGD": lambda: keras.optimizers.SGD(1e-3, 0.9)}
    for name in MODELS:
        for rule, make in makers.items():
            for mode, column in columns.items():
                pair = [Contender(name, x, mode) for x in (make(), keras_demon.from_keras(make()))]
                for _ in range(EPOCHS):
                    for contender in pair:
                        contender.epoch()
                stock, ours = (contender.step_seconds() for contender in pair)
                yield Ratio("A step of `fit`", f"{name}, {rule}", column, stock, ours)
