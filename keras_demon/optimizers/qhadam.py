"""Quasi-hyperbolic Adam."""

from typing import Any

from keras import ops

from keras_demon.checks import BELOW_ONE, FINITE, MOMENTUM, NON_NEGATIVE, UNIT
from keras_demon.hyperparameters.declarations import Hyperparameter
from keras_demon.optimizer import Optimizer
from keras_demon.optimizers.moments import (
    NEGLIGIBLE,
    average,
    filled_share,
    moment_slots,
    second_moment,
)
from keras_demon.registry import register
from keras_demon.rule import Slots, Values
from keras_demon.tensors import Tensor


@register("qhadam")
class QHAdam(Optimizer):
    """Adam with the newest gradient blended into both moments (Ma and Yarats, arXiv 1810.06801).

        m, s = Adam's two averages, each divided by 1 - beta**t
        w -= learning_rate * (nu_1 * m + (1 - nu_1) * g)
             / (sqrt(nu_2 * s + (1 - nu_2) * g**2) + epsilon)

    With both nus at 1 it is Adam, and Adam's rate is the place to start.

    >>> keras_demon.QHAdam(3e-4, beta_2=0.99).nu_1
    0.7
    """

    beta_1 = Hyperparameter(MOMENTUM)
    beta_2 = Hyperparameter(BELOW_ONE)
    nu_1 = Hyperparameter(FINITE)
    nu_2 = Hyperparameter(UNIT)
    epsilon = Hyperparameter(NON_NEGATIVE)
    elementwise = True
    momentum_name = "beta_1"

    def __init__(
        self,
        learning_rate: Any = 1e-3,
        beta_1: Any = 0.9,
        beta_2: Any = 0.999,
        nu_1: Any = 0.7,
        nu_2: Any = 1.0,
        epsilon: Any = 1e-8,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self.beta_1, self.beta_2, self.epsilon = beta_1, beta_2, epsilon
        self.nu_1, self.nu_2 = nu_1, nu_2

    def slots(self) -> dict[str, float]:
        return moment_slots(amsgrad=False)

    def prepare(self, h: Values) -> None:
        h.momentum_share = h.nu_1 / filled_share(h.beta_1, h)
        h.square_share = ops.maximum(h.nu_2, NEGLIGIBLE) / filled_share(h.beta_2, h)

    def rule(self, w: Tensor, g: Tensor, slots: Slots, h: Values) -> tuple[Tensor, Slots]:
        m = average(slots["momentum"], g, h.beta_1)
        square, squares = second_moment(g, slots, h)
        direction = h.momentum_share * m + (1 - h.nu_1) * g
        size = ops.sqrt(h.square_share * square + (1 - h.nu_2) * g * g) + h.epsilon
        return w - h.learning_rate * (direction / size), {"momentum": m, **squares}
