"""A whole step of `fit` with Demon and FitHorizon, beside the stock optimizer.

python -m benchmarks.fit [MODELS...]        # on the backend in KERAS_BACKEND
"""

import functools
from collections.abc import Callable
from typing import Annotated, Any

import keras
import numpy as np
import typer
from keras import layers

import keras_demon
from benchmarks.timing import print_table, race


def _dense(widths: list[int]) -> list[Any]:
    return [layers.Dense(width, "relu") for width in widths]


# The layers, the input's width, the batch size and the steps in an epoch.
MODELS: dict[str, tuple[Callable[[], list[Any]], int, int, int]] = {
    "autoencoder": (lambda: _dense([512, 256, 128, 2, 128, 256, 512, 784]), 784, 100, 100),
    "deep and thin": (lambda: _dense([32] * 40), 32, 32, 200),
    "wide": (lambda: _dense([2048] * 4), 2048, 16, 20),
}


def epoch(name: str, optimizer: Any, jit_compile: bool | str) -> Callable[[], Any]:
    make_layers, width, batch_size, steps = MODELS[name]
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((width,)), *make_layers(), layers.Dense(1)])
    model.compile(optimizer, "mse", jit_compile=jit_compile)
    x = np.random.default_rng(0).standard_normal((batch_size * steps, width), dtype="float32")
    callbacks = [keras_demon.FitHorizon()] if isinstance(optimizer, keras_demon.Optimizer) else []
    return functools.partial(model.fit, x, x[:, 0], batch_size, verbose=0, callbacks=callbacks)


def main(
    models: Annotated[list[str] | None, typer.Argument(help=", ".join(MODELS))] = None,
) -> None:
    rows = []
    modes: list[bool | str] = ["auto", True] if keras.config.backend() == "tensorflow" else ["auto"]
    for name in models or MODELS:
        steps = MODELS[name][-1]
        for make in (keras.optimizers.Adam, lambda: keras.optimizers.SGD(1e-3, momentum=0.9)):
            for mode in modes:
                twin = keras_demon.from_keras(make())
                contenders = {"stock": epoch(name, make(), mode), "ours": epoch(name, twin, mode)}
                stock, ours = race(contenders, rounds=3).values()
                times = [
                    1e3 * stock.later / steps,
                    1e3 * ours.later / steps,
                    stock.later / ours.later,
                ]
                rows.append([name, type(twin).__name__, mode, *times, stock.first, ours.first])
    header = ["model", "optimizer", "jit_compile", "stock ms", "Demon ms", "speed-up"]
    header += ["stock first epoch s", "Demon first epoch s"]
    print_table(f"One step of fit on {keras.config.backend()}", header, rows)


if __name__ == "__main__":
    typer.run(main)
