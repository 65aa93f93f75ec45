"""Lookahead and SWA as tensorflow-addons spells them. Both only set arguments of the optimizer."""

from typing import Any

from keras_demon.optimizer import Optimizer
from keras_demon.registry import get


def Lookahead(
    optimizer: Optimizer | str, sync_period: int = 6, slow_step_size: float = 0.5
) -> Optimizer:
    """Turn on Lookahead (arXiv 1907.08610) in an optimizer, and return it.

    Every `sync_period` updates, `slow += slow_step_size * (w - slow)`, and `w = slow`.

    >>> ranger = keras_demon.Lookahead(keras_demon.RAdam())
    """
    return _turn_on(optimizer, sync_period=sync_period, slow_step_size=slow_step_size)


def SWA(
    optimizer: Optimizer | str, start_averaging: int = 0, average_period: int = 10
) -> Optimizer:
    """Turn on stochastic weight averaging (arXiv 1803.05407) in an optimizer, and return it.

    It evaluates the mean of every `average_period`th update's weights, from update number
    `start_averaging` on, counted from 0. `fit` swaps that in, and refreshes batch norm for it.

    >>> model.compile(keras_demon.SWA(keras_demon.SGD(0.01), start_averaging=1000), loss="mse")
    """
    return _turn_on(optimizer, start_averaging=start_averaging, average_period=average_period)


def _turn_on(given: object, **arguments: Any) -> Optimizer:
    optimizer = get(given) if isinstance(given, str) else given
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            "Lookahead and SWA take a keras-demon optimizer, such as keras_demon.Adam in place of "
            f"Keras's. Received: {given!r}"
        )
    optimizer.follow_with(**arguments)
    return optimizer
