"""Quasi-hyperbolic momentum."""

from typing import Any

from keras_demon.checks import FINITE, MOMENTUM
from keras_demon.hyperparameters.declarations import Hyperparameter
from keras_demon.optimizer import Optimizer
from keras_demon.optimizers.moments import average
from keras_demon.registry import register
from keras_demon.rule import Slots, Values
from keras_demon.tensors import Tensor


@register("qhm")
class QHM(Optimizer):
    """A blend of momentum and plain SGD (Ma and Yarats, arXiv 1810.06801).

        m = momentum * m + (1 - momentum) * g
        w -= learning_rate * (nu * m + (1 - nu) * g)

    `m` is an average, not a sum, so use about ten times the rate of SGD with momentum 0.9, and
    leave `momentum` and `nu` at their defaults.

    >>> decay = keras_demon.schedules.Demon(0.99)
    >>> keras_demon.QHM(momentum=decay, total_steps=1000).momentum
    0.99
    """

    momentum = Hyperparameter(MOMENTUM)
    nu = Hyperparameter(FINITE)
    elementwise = True
    momentum_name = "momentum"

    def __init__(
        self, learning_rate: Any = 0.1, momentum: Any = 0.999, nu: Any = 0.7, **kwargs: Any
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self.momentum, self.nu = momentum, nu

    def slots(self) -> dict[str, float]:
        return {"momentum": 0.0}

    def rule(self, w: Tensor, g: Tensor, slots: Slots, h: Values) -> tuple[Tensor, Slots]:
        m = average(slots["momentum"], g, h.momentum)
        return w - h.learning_rate * average(m, g, h.nu), {"momentum": m}
