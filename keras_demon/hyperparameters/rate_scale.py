"""Lets a converted optimizer's `learning_rate` be read and set on the original's scale."""

import dataclasses
from typing import Any

import keras
from keras import ops

from keras_demon.checks import NON_NEGATIVE
from keras_demon.hyperparameters.declarations import Hyperparameter, Tunable
from keras_demon.schedules.schedule import Schedule
from keras_demon.tensors import Tensor, Variable


@keras.saving.register_keras_serializable("keras_demon")
@dataclasses.dataclass
class ScaledRate(keras.optimizers.schedules.LearningRateSchedule):
    """A Keras schedule times a constant. From step `until`, if given, it holds its value."""

    schedule: Any
    factor: float
    until: int | None = None

    def __call__(self, step: Tensor) -> Tensor:
        step = step if self.until is None else ops.minimum(step, self.until)
        return self.schedule(step) * self.factor

    def get_config(self) -> dict[str, Any]:
        config = {
            "schedule": keras.saving.serialize_keras_object(self.schedule),
            "factor": self.factor,
        }
        return config if self.until is None else config | {"until": self.until}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "ScaledRate":
        return cls(
            **config | {"schedule": keras.saving.deserialize_keras_object(config["schedule"])}
        )


def scaled(rate: Any, factor: float) -> Any:
    """A number, a Keras schedule or a function, times `factor`."""
    if factor == 1:
        return rate
    if isinstance(rate, keras.optimizers.schedules.LearningRateSchedule):
        return ScaledRate(rate, factor)
    if callable(rate):
        return lambda: rate() * factor
    return tidy(NON_NEGATIVE.check("learning_rate", rate) * factor)


def tidy(number: float) -> float:
    """Without the rounding error of `1 - 0.9`."""
    return float(f"{number:.12g}")


class Rate(Hyperparameter):
    """The attribute is the rule's rate over `rate_scale`, as a script's callbacks expect."""

    def __get__(self, optimizer: Tunable | None, owner: type | None = None) -> Any:
        value = super().__get__(optimizer, owner)
        if optimizer is None or (scale := optimizer.hyperparameters.rate_scale) == 1:
            return value
        return _View(value, scale) if isinstance(value, keras.Variable) else value / scale

    def __set__(self, optimizer: Tunable, value: Any) -> None:
        # One of our schedules was written for the rule, and not for the original.
        scale = 1 if isinstance(value, Schedule) else optimizer.hyperparameters.rate_scale
        super().__set__(optimizer, scaled(value, scale))


class _View(keras.Variable):
    """Stands for a variable over a constant, and has no memory of its own."""

    def __init__(self, variable: Variable, scale: float) -> None:
        self.__dict__.update(vars(variable))
        self.viewed, self.scale = variable, scale

    @property
    def value(self) -> Tensor:
        return ops.stop_gradient(self.viewed.value / self.scale)

    def assign(self, value: Any) -> Any:
        self.viewed.assign(value * self.scale)
        return value
