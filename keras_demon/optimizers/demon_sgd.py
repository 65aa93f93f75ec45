"""SGD with decaying momentum."""

from typing import Any, ClassVar

import keras

from keras_demon.checks import MOMENTUM
from keras_demon.hyperparameters.declarations import Hyperparameter, ScheduleField
from keras_demon.optimizers.demon import DemonOptimizer, demon_schedule
from keras_demon.optimizers.sgd import SGD
from keras_demon.registry import register


@register("demon-sgd")
class DemonSGD(DemonOptimizer, SGD):
    """SGD whose momentum decays over the run, while the learning rate stays put.

    It must know the length of the run: pass `FitHorizon()` to `fit`, or give `total_steps`.

        p = clip((1 - t / total_steps) / (1 - delay), 0, 1)
        beta = momentum * p / (1 - momentum + momentum * p)    # if final_momentum is 0
        v = beta * v - learning_rate * g
        w += v

    Start from the rate that suits SGD with momentum, or a third of it with a momentum of 0.95.
    Most of the gain comes in the last steps, so compare only finished runs.

    Args:
        momentum: The initial momentum. The attribute of this name gives the current one.
        delay: The share of the run before the decay starts. The paper's appendix uses 0.75.
        final_momentum: The momentum at the horizon, which may be negative.

    >>> model.compile(keras_demon.DemonSGD(0.03, momentum=0.95), loss="mse")
    >>> history = model.fit(x, y, epochs=2, callbacks=[keras_demon.FitHorizon()], verbose=0)
    >>> model.optimizer.momentum
    0.0
    """

    momentum = Hyperparameter(MOMENTUM, fixed_form=True)
    final_momentum = ScheduleField("final")
    stock_twin = keras.optimizers.SGD
    presets: ClassVar = {}

    def __init__(
        self,
        learning_rate: Any = 0.01,
        momentum: float = 0.9,
        *,
        total_steps: int | None = None,
        delay: float = 0.0,
        final_momentum: float = 0.0,
        nesterov: bool = False,
        jit_compile: bool | str = "auto",
        **kwargs: Any,
    ) -> None:
        decay = demon_schedule("momentum", momentum, final_momentum, delay)
        super().__init__(
            learning_rate,
            decay,
            nesterov,
            total_steps=total_steps,
            jit_compile=jit_compile,
            **kwargs,
        )
