"""From a tuned stock optimizer to its Demon twin."""

import dataclasses
from typing import Any

import keras

from keras_demon.checks import MOMENTUM
from keras_demon.hooks import keras_hooks
from keras_demon.loss_scale import LossScaleOptimizer
from keras_demon.optimizers.demon_adam import DemonAdam
from keras_demon.optimizers.demon_sgd import DemonSGD
from keras_demon.tensors import Tensor


@keras.saving.register_keras_serializable("keras_demon")
@dataclasses.dataclass
class ScaledRate(keras.optimizers.schedules.LearningRateSchedule):
    """A Keras schedule times a constant."""

    schedule: Any
    factor: float

    def __call__(self, step: Tensor) -> Tensor:
        return self.schedule(step) * self.factor

    def get_config(self) -> dict[str, Any]:
        return {
            "schedule": keras.saving.serialize_keras_object(self.schedule),
            "factor": self.factor,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "ScaledRate":
        return cls(keras.saving.deserialize_keras_object(config["schedule"]), config["factor"])


def from_keras(optimizer: Any, **demon_arguments: Any) -> Any:
    """The Demon twin of a stock SGD, Adam or AdamW, with its state fresh.

    The twin starts with steps as long as the original's, and shrinks weights as fast: Adam's rate
    is multiplied by `1 - beta_1`, and its weight decay divided by that. A different initial
    momentum among `demon_arguments` is allowed for in the same way. Plain SGD has no momentum to
    decay, and gets 0.9. All other `demon_arguments` go to the twin as they are.

    >>> twin = keras_demon.from_keras(keras.optimizers.AdamW(1e-3, weight_decay=0.01), delay=0.75)
    >>> twin.current_values()["learning_rate"], twin.weight_decay
    (0.0001, 0.1)
    """
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        twin = from_keras(optimizer.inner_optimizer, **demon_arguments)
        return LossScaleOptimizer(twin, optimizer.initial_scale, optimizer.dynamic_growth_steps)
    is_stock = type(optimizer).__module__.startswith("keras.")
    if not (is_stock and isinstance(optimizer, keras.optimizers.SGD | keras.optimizers.Adam)):
        raise ValueError(
            "`from_keras` takes an instance of keras.optimizers.SGD, Adam or AdamW. "
            f"Received: optimizer={optimizer!r}"
        )
    config = optimizer.get_config()
    del config["name"]
    is_sgd = isinstance(optimizer, keras.optimizers.SGD)
    name = "momentum" if is_sgd else "beta_1"
    old = config[name]
    config[name] = MOMENTUM.check(name, demon_arguments.get(name, old or 0.9))
    # A sum of gradients with momentum b is 1 / (1 - b) times their average, which Adam uses.
    factor = (1 - config[name]) / (1 - old if is_sgd else 1)

    config["learning_rate"] = _scale_rate(keras_hooks.learning_rate_source(optimizer), factor)
    if config["weight_decay"] is not None:
        config["weight_decay"] = _tidy(config["weight_decay"] / factor)
    twin = (DemonSGD if is_sgd else DemonAdam)(**(config | demon_arguments))
    keras_hooks.copy_decay_exclusions(optimizer, twin)
    return twin


def _scale_rate(rate: Any, factor: float) -> Any:
    if isinstance(rate, keras.optimizers.schedules.LearningRateSchedule):
        return rate if factor == 1 else ScaledRate(rate, factor)
    if callable(rate):
        return rate if factor == 1 else lambda: rate() * factor
    return _tidy(float(str(rate.numpy())) * factor)


def _tidy(number: float) -> float:
    """Without the rounding error of `1 - 0.9`."""
    return float(f"{number:.12g}")
