"""Demon's search space."""

from collections.abc import Sequence
from typing import Any

import keras_tuner

import keras_demon
from tuning.errors import unknown

# Five rungs of the papers' ladder, around the rates that they most often found best.
_RATES = {
    "demon-adam": (1e-5, 3e-5, 1e-4, 3e-4, 1e-3),
    "demon-sgd": (1e-3, 3e-3, 1e-2, 3e-2, 1e-1),
}


def demon_space(
    hp: keras_tuner.HyperParameters,
    optimizer: str = "demon-adam",
    *,
    learning_rate: float | Sequence[float] | None = None,
    momentum: float | Sequence[float] = (0.9, 0.95, 0.97),
    delay: float | Sequence[float] = 0.0,
    **arguments: Any,
) -> keras_demon.Optimizer:
    """A Demon optimizer for use inside `build(hp)`. `tuning.Tuner` sets its horizon.

    Args:
        optimizer: "demon-adam" or "demon-sgd".
        learning_rate: The values to try. By default five, in steps of about 3.
        momentum: The starting momenta to try (`beta_1` for Adam).
        delay: The shares of the run to wait before the decay; the paper tries 0, 0.5 and 0.75.
        **arguments: For the optimizer, such as `weight_decay`.
    """
    if optimizer not in _RATES:
        raise unknown("Demon optimizer", optimizer, _RATES)

    def choose(name: str, values: float | Sequence[float]) -> float:
        listed = [values] if isinstance(values, int | float) else values
        return float(hp.Choice(name, [float(value) for value in listed]))

    rate = choose("learning_rate", _RATES[optimizer] if learning_rate is None else learning_rate)
    demon = keras_demon.DemonAdam if optimizer == "demon-adam" else keras_demon.DemonSGD
    return demon(rate, choose("momentum", momentum), delay=choose("delay", delay), **arguments)
