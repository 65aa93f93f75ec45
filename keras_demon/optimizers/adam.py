"""Adam, AMSGrad and AdamW."""

from typing import Any, ClassVar

from keras import ops

from keras_demon.checks import BELOW_ONE, MOMENTUM, NON_NEGATIVE, check_choice
from keras_demon.hyperparameters.declarations import Hyperparameter
from keras_demon.optimizer import Optimizer
from keras_demon.optimizers.moments import average, bias_correction, moment_slots, second_moment
from keras_demon.registry import register
from keras_demon.rule import Slots, Values
from keras_demon.tensors import Tensor


@register("adam", amsgrad={"amsgrad": True})
class Adam(Optimizer):
    """`keras.optimizers.Adam`, with a schedule for any hyperparameter.

        m = beta_1 * m + (1 - beta_1) * g
        s = beta_2 * s + (1 - beta_2) * g**2     # AMSGrad divides by the highest s so far
        w -= learning_rate * sqrt(1 - beta_2**t) / (1 - beta_1**t) * m / (sqrt(s) + epsilon)

    Try rates from 1e-4 to 3e-3. A scheduled beta enters the bias correction at its current
    value, as in torch. Decaying `beta_1` here does not shorten the steps; `DemonAdam` does.

    >>> rate = keras_demon.schedules.warmup_stable_decay(1e-3)
    >>> model.compile(keras_demon.Adam(rate, total_steps=1000), loss="mse")
    """

    beta_1 = Hyperparameter(MOMENTUM)
    beta_2 = Hyperparameter(BELOW_ONE)
    epsilon = Hyperparameter(NON_NEGATIVE)
    elementwise = True
    momentum_name = "beta_1"
    options: ClassVar[tuple[str, ...]] = ("amsgrad",)
    presets: ClassVar = {name: {"epsilon": 1e-8} for name in ("torch", "tensorflow", "dynet")}

    def __init__(
        self,
        learning_rate: Any = 1e-3,
        beta_1: Any = 0.9,
        beta_2: Any = 0.999,
        epsilon: Any = 1e-7,
        amsgrad: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self.beta_1, self.beta_2, self.epsilon = beta_1, beta_2, epsilon
        self.amsgrad = check_choice("amsgrad", amsgrad)

    def slots(self) -> dict[str, float]:
        return moment_slots(self.amsgrad)

    def prepare(self, h: Values) -> None:
        h.corrected_rate = h.learning_rate * bias_correction(h.beta_1, h.beta_2, h)

    def direction(self, m: Tensor, size: Tensor, h: Values) -> Tensor:
        return m / size

    def rule(self, w: Tensor, g: Tensor, slots: Slots, h: Values) -> tuple[Tensor, Slots]:
        m = average(slots["momentum"], g, h.beta_1)
        square, squares = second_moment(g, slots, h)
        direction = self.direction(m, ops.sqrt(square) + h.epsilon, h)
        return w - h.corrected_rate * direction, {"momentum": m, **squares}


@register("adamw")
class AdamW(Adam):
    """`Adam` with decoupled weight decay on by default, as `keras.optimizers.AdamW`.

        w -= learning_rate * weight_decay * w    # then as Adam

    Try decays from 1e-3 to 0.1. With `scale_weight_decay=False` the learning rate is left out of
    that line, as in tensorflow-addons.

    >>> decay = keras_demon.schedules.Linear(0.04, final=0.4)
    >>> keras_demon.AdamW(1e-3, weight_decay=decay, total_steps=1000).weight_decay
    0.04
    """

    def __init__(
        self, learning_rate: Any = 1e-3, weight_decay: Any = 0.004, *args: Any, **kwargs: Any
    ) -> None:
        super().__init__(learning_rate, *args, weight_decay=weight_decay, **kwargs)
