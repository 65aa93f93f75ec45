"""Stochastic gradient descent, with or without momentum."""

from typing import Any, ClassVar

from keras_demon.checks import MOMENTUM, check_choice
from keras_demon.hyperparameters.declarations import Hyperparameter
from keras_demon.optimizer import Optimizer
from keras_demon.registry import register
from keras_demon.rule import Slots, Values
from keras_demon.tensors import Tensor


@register("sgd", sgdm={"momentum": 0.9})
class SGD(Optimizer):
    """`keras.optimizers.SGD`, with a schedule for any hyperparameter.

        v = momentum * v - learning_rate * g
        w += v                                   # or, with Nesterov:
        w += momentum * v - learning_rate * g

    Tune the learning rate in steps of about 3, with a momentum of 0.9. With a constant momentum
    of 0 there is no `v`, and momentum cannot be turned on after the first step.

    >>> from keras_demon import SGD, schedules
    >>> optimizer = SGD(schedules.one_cycle(0.1), schedules.one_cycle_momentum(), total_steps=100)
    >>> optimizer.current_values()
    {'learning_rate': 0.01, 'momentum': 0.95}
    """

    momentum = Hyperparameter(MOMENTUM)
    elementwise = True
    momentum_name = "momentum"
    options = ("nesterov",)
    presets: ClassVar = {"torch": {}, "tensorflow": {}, "dynet": {}}

    def __init__(
        self, learning_rate: Any = 0.01, momentum: Any = 0.0, nesterov: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self.momentum = momentum
        self.nesterov = check_choice("nesterov", nesterov)

    def slots(self) -> dict[str, float]:
        return {} if self.hyperparameters["momentum"].source == 0 else {"velocity": 0.0}

    def rests(self) -> bool:
        return not self.slots()

    is_linear = rests

    def rule(self, w: Tensor, g: Tensor, slots: Slots, h: Values) -> tuple[Tensor, Slots]:
        descent = h.learning_rate * g
        if not slots:
            return w - descent, {}
        v = h.momentum * slots["velocity"] - descent
        return w + (h.momentum * v - descent if self.nesterov else v), {"velocity": v}


@register("sgdw")
class SGDW(SGD):
    """`SGD` with decoupled weight decay on by default (Loshchilov and Hutter, arXiv 1711.05101).

        w -= learning_rate * weight_decay * w    # then as SGD

    With `scale_weight_decay=False` the learning rate is left out of that line, as in
    tensorflow-addons; the decay should then follow the same schedule as the rate.

    >>> keras_demon.SGDW(0.1, 0.9, weight_decay=1e-4, scale_weight_decay=False).weight_decay
    0.0001
    """

    def __init__(self, *args: Any, weight_decay: Any = 0.004, **kwargs: Any) -> None:
        super().__init__(*args, weight_decay=weight_decay, **kwargs)
