"""Demon's search space."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import keras_tuner

import keras_demon
from keras_demon.optimizers.demon import DemonOptimizer
from keras_demon.optimizers.matrix import MatrixOptimizer
from tuning.engine import rates
from tuning.errors import UsageError, unknown
from tuning.oracles.climb import Ladder

Values: TypeAlias = float | Sequence[float]


def demon_space(
    hp: keras_tuner.HyperParameters,
    optimizer: str = "demon-adam",
    *,
    learning_rate: Values | None = None,
    momentum: Values | None = None,
    delay: Values | None = None,
    **arguments: Any,
) -> keras_demon.Optimizer:
    """One of our optimizers, for use inside `build(hp)`. `tuning.Tuner` sets its horizon.

    Args:
        optimizer: Its name, as for `keras_demon.get`.
        learning_rate: The values to try. By default five around its own, in steps of about 3;
            for Demon SOAP and Demon Muon, around 1e-3.
        momentum: The starting momenta to try (`beta_1` for Adam). Demon's are 0.9, 0.95 and 0.97.
        delay: The shares of the run to wait before Demon's decay; the paper tries 0, 0.5 and 0.75.
        **arguments: For the optimizer, such as `weight_decay`.
    """
    if optimizer not in keras_demon.names():
        raise unknown("optimizer", optimizer, keras_demon.names())

    def choose(name: str, values: Values) -> float:
        listed = [values] if isinstance(values, int | float) else values
        return float(hp.Choice(name, [float(value) for value in listed]))

    kind = keras_demon.registry.class_of(optimizer)
    is_demon = issubclass(kind, DemonOptimizer)
    if learning_rate is None:
        ladder = Ladder([rates.peak(keras_demon.get(optimizer))])
        # Their default has to be safe untuned, and their best rate is more often above it.
        middle = int(is_demon and issubclass(kind, MatrixOptimizer))
        learning_rate = [ladder.rate(middle + rung) for rung in range(-2, 3)]
    arguments["learning_rate"] = choose("learning_rate", learning_rate)
    if momentum is not None or is_demon:
        given = (0.9, 0.95, 0.97) if momentum is None else momentum
        arguments[kind.momentum_name or "momentum"] = choose("momentum", given)
    if is_demon:
        own = keras_demon.get(optimizer).get_config()["delay"]
        arguments["delay"] = choose("delay", own if delay is None else delay)
    elif delay:
        raise UsageError(f"{optimizer} has no decay of the momentum to delay.")
    return keras_demon.get(optimizer, **arguments)
