"""Changes to the learning rate of a user's optimizer, whatever form it has."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

import keras_demon
from keras_demon.hooks import keras_hooks
from keras_demon.hyperparameters import rate_scale
from keras_demon.schedules import Scale, Schedule

_RATES = ("initial_learning_rate", "warmup_target", "end_learning_rate", "values")


@dataclasses.dataclass
class _Hastened(keras.optimizers.schedules.LearningRateSchedule):
    schedule: Any
    speed: float

    def __call__(self, step: Any) -> Any:
        return self.schedule(keras.ops.cast(keras.ops.cast(step, "float32") * self.speed, "int32"))

    def get_config(self) -> dict[str, Any]:
        return {"schedule": keras.saving.serialize_keras_object(self.schedule), "speed": self.speed}


def _source(optimizer: Any) -> Any:
    if isinstance(optimizer, keras_demon.Optimizer):
        return optimizer.hyperparameters["learning_rate"].current_source()
    source = keras_hooks.learning_rate_source(optimizer)
    return source if callable(source) else float(str(source.numpy()))


def _change(optimizer: Any, change: Callable[[Any], Any]) -> None:
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    if isinstance(optimizer, keras_demon.Optimizer):
        optimizer.hyperparameters.assign("learning_rate", change(_source(optimizer)))
    else:
        optimizer.learning_rate = change(_source(optimizer))


def peak(optimizer: Any) -> float:
    """The highest rate, or for a Keras schedule about that."""
    source = _source(getattr(optimizer, "inner_optimizer", optimizer))
    if isinstance(source, Schedule):
        return max(source.levels())
    if isinstance(source, keras.optimizers.schedules.LearningRateSchedule):
        given = [getattr(source, name, None) or 0 for name in _RATES[:2]]
        steps = [0, *2 ** np.arange(20)]
        rates = [source(keras.ops.convert_to_tensor(step, "int32")) for step in steps]
        return float(f"{max(map(float, [*given, *rates])):.6g}")
    return float(source() if callable(source) else source)


def scale(optimizer: Any, factor: float) -> None:
    def scaled(source: Any) -> Any:
        if isinstance(source, Schedule):
            return Scale(source, factor)
        if not type(source).__module__.startswith("keras."):
            return rate_scale.scaled(source, factor)
        # One of Keras's own stays one, so that it can be shown as code.
        config = source.get_config()
        rates = {name: config[name] for name in _RATES if config.get(name) is not None}
        rates = keras.tree.map_structure(lambda rate: rate_scale.tidy(rate * factor), rates)
        return type(source).from_config(config | rates)

    if factor != 1:
        _change(optimizer, scaled)


def hasten(optimizer: Any, speed: float) -> None:
    """Make a Keras schedule, which has no horizon, run its course in a shorter run."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    if isinstance(inner, keras.optimizers.Optimizer) and not hasattr(inner, "optimizers"):
        source, kind = _source(inner), keras.optimizers.schedules.LearningRateSchedule
        if isinstance(source, kind) and not isinstance(source, Schedule | _Hastened):
            _change(inner, lambda source: _Hastened(source, speed))


def with_scheduler_changed(callbacks: list[Any], factor: float = 1, speed: float = 1) -> list[Any]:
    """With each `LearningRateScheduler` at `factor` times its rates, and `speed` times its pace."""

    def changed(callback: Any) -> Any:
        given, copied = callback.schedule, copy.copy(callback)

        def schedule(epoch: int, rate: float) -> float:
            rate /= factor
            first = round((epoch - 1) * speed) + 1 if epoch else 0
            for passed in range(first, round(epoch * speed) + 1):  # It may go from the last rate.
                try:
                    rate = given(passed, rate)
                except TypeError:  # As in Keras: it may take the epoch alone.
                    rate = given(passed)
            return float(rate * factor)

        copied.schedule = schedule
        return copied

    kind, differs = keras.callbacks.LearningRateScheduler, (factor, speed) != (1, 1)
    return [changed(x) if differs and isinstance(x, kind) else x for x in callbacks]
