"""Element-wise optimizers on the LSTM's weights: beside Keras's, and per byte beside DemonAdam."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import keras

import keras_demon
from benchmarks.shapes import SHAPES
from benchmarks.timing import Ratio, race
from benchmarks.update import BACKEND, FIT_MODE, HORIZON, keras_step
from keras_demon.optimizers.matrix import MatrixOptimizer

STOCK: dict[str, Callable[[], Any]] = {
    "sgd": keras.optimizers.SGD,
    "sgdw": partial(keras.optimizers.SGD, weight_decay=0.004),
    "sgdm": partial(keras.optimizers.SGD, momentum=0.9),
    "adam": keras.optimizers.Adam,
    "amsgrad": partial(keras.optimizers.Adam, amsgrad=True),
    "adamw": keras.optimizers.AdamW,
    "adagrad": keras.optimizers.Adagrad,
    "rmsprop": keras.optimizers.RMSprop,
}


def compare() -> Iterator[Ratio]:
    step = partial(keras_step, shapes=SHAPES["lstm"], mode=FIT_MODE)
    ours = {name: keras_demon.get(name, total_steps=HORIZON) for name in keras_demon.names()}
    ours = {name: x for name, x in ours.items() if not isinstance(x, MatrixOptimizer)}
    ours["padam, partial=0.2"] = keras_demon.Padam(partial=0.2)
    contenders = {}
    for name, optimizer in ours.items():
        contenders[name] = step(optimizer)
        if name in STOCK:
            contenders[f"stock {name}"] = step(STOCK[name]())
    contenders["control"] = step(keras.optimizers.Adam())
    times = {name: timing.later for name, timing in race(contenders).items()}

    cell = partial(Ratio, "Every optimizer")
    for name, optimizer in ours.items():
        if name in STOCK:
            yield cell(f"`{name}`", f"{BACKEND}, stock", times[f"stock {name}"], times[name])
        if BACKEND == "tensorflow":
            # The gradient is read; the weight and each slot are read and written.
            fair = times["demon-adam"] * (3 + 2 * len(optimizer.slots())) / 7
            yield cell(f"`{name}`", "DemonAdam, per byte", fair, times[name])
    yield cell("Keras's Adam, twice", f"{BACKEND}, stock", times["stock adam"], times["control"])
