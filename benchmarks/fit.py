"""A whole step of `fit` with Demon and FitHorizon, beside the stock optimizer.

python -m benchmarks.fit [MODELS...]        # on the backend in KERAS_BACKEND
"""

import time
from collections.abc import Callable
from typing import Annotated, Any

import keras
import numpy as np
import typer
from keras import layers

import keras_demon
from benchmarks.timing import Timing, print_table


def _dense(widths: list[int]) -> list[Any]:
    return [layers.Dense(width, "relu") for width in widths]


# The layers, the input's width, the batch size and the steps in an epoch.
MODELS: dict[str, tuple[Callable[[], list[Any]], int, int, int]] = {
    "autoencoder": (lambda: _dense([512, 256, 128, 2, 128, 256, 512, 784]), 784, 100, 100),
    "deep and thin": (lambda: _dense([32] * 40), 32, 32, 200),
    "wide": (lambda: _dense([2048] * 4), 2048, 16, 20),
}


class Contender(keras.callbacks.Callback):
    """Clocks the batches of `fit` alone: around them, tf.data waits for a coarse timer."""

    def __init__(self, name: str, optimizer: Any, jit_compile: bool | str) -> None:
        super().__init__()
        make_layers, width, self._batch_size, steps = MODELS[name]
        keras.utils.set_random_seed(0)
        self._net = keras.Sequential([keras.Input((width,)), *make_layers(), layers.Dense(1)])
        self._net.compile(optimizer, "mse", jit_compile=jit_compile)
        self._x = np.random.default_rng(0).standard_normal((self._batch_size * steps, width), "f")
        self._others = (
            [keras_demon.FitHorizon()] if isinstance(optimizer, keras_demon.Optimizer) else []
        )
        self.starts: list[list[float]] = []

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self.starts[-1].append(time.perf_counter())

    def epoch(self) -> None:
        self.starts.append([])
        callbacks = [self, *self._others]
        self._net.fit(self._x, self._x[:, 0], self._batch_size, verbose=0, callbacks=callbacks)

    def timing(self) -> Timing:
        first, *later = map(np.diff, self.starts)
        return Timing(first[0], float(np.median([steps[1:].mean() for steps in later])))


def main(
    models: Annotated[list[str] | None, typer.Argument(help=", ".join(MODELS))] = None,
) -> None:
    rows = []
    modes: list[bool | str] = ["auto", True] if keras.config.backend() == "tensorflow" else ["auto"]
    for name in models or MODELS:
        for make in (keras.optimizers.Adam, lambda: keras.optimizers.SGD(1e-3, momentum=0.9)):
            for mode in modes:
                twin = keras_demon.from_keras(make())
                pair = Contender(name, make(), mode), Contender(name, twin, mode)
                for _ in range(6):
                    for contender in pair:
                        contender.epoch()
                stock, ours = (contender.timing() for contender in pair)
                times = [1e3 * stock.later, 1e3 * ours.later, stock.later / ours.later]
                rows.append([name, type(twin).__name__, mode, *times, stock.first, ours.first])
    header = ["model", "optimizer", "jit_compile", "stock ms", "Demon ms", "speed-up"]
    header += ["stock first s", "Demon first s"]
    print_table(f"One step of fit on {keras.config.backend()}", header, rows)


if __name__ == "__main__":
    typer.run(main)
