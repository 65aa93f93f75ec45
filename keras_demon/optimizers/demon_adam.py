"""Adam with decaying momentum."""

from typing import Any, ClassVar

import keras
from keras import ops

from keras_demon.checks import BELOW_ONE, MOMENTUM, NON_NEGATIVE, check_choice
from keras_demon.hyperparameters.declarations import Hyperparameter, ScheduleField
from keras_demon.optimizers.demon import DemonOptimizer, demon_schedule
from keras_demon.optimizers.moments import filled_share, moment_slots, root, second_moment, summable
from keras_demon.registry import register
from keras_demon.rule import Slots, Values
from keras_demon.tensors import Tensor


@register("demon-adam")
class DemonAdam(DemonOptimizer):
    """Adam whose momentum decays over the run. **Use a tenth of Adam's learning rate.**

    It sums gradients where Adam averages them, so at one rate its steps are `1 / (1 - beta_1)`
    times as long. `from_keras` converts a tuned Adam, weight decay included. It must also know the
    length of the run: pass `FitHorizon()` to `fit`, or give `total_steps`.

        p = clip((1 - t / total_steps) / (1 - delay), 0, 1)
        beta = beta_1 * p / (1 - beta_1 + beta_1 * p)          # if final_beta_1 is 0
        m = g + beta * m
        s = beta_2 * s + (1 - beta_2) * g**2
        w -= learning_rate * m / (sqrt(s / (1 - beta_2**(t + 1))) + epsilon)

    Args:
        beta_1: The initial momentum. The attribute of this name gives the current one.
        delay: The share of the run before the decay starts. The paper's appendix uses 0.75.
        final_beta_1: The momentum at the horizon, which may be negative.
        bias_correction: False divides by `sqrt(s + epsilon)`, as the paper prints it.
        amsgrad: Divide by the highest `s` so far.

    >>> model.compile(keras_demon.DemonAdam(1e-4), loss="mse")
    >>> history = model.fit(x, y, epochs=2, callbacks=[keras_demon.FitHorizon()], verbose=0)
    >>> model.optimizer.beta_1
    0.0
    """

    beta_1 = Hyperparameter(MOMENTUM, fixed_form=True)
    beta_2 = Hyperparameter(BELOW_ONE)
    epsilon = Hyperparameter(NON_NEGATIVE)
    final_beta_1 = ScheduleField("final")
    stock_twin = keras.optimizers.Adam
    elementwise = True
    momentum_name = "beta_1"
    options: ClassVar[tuple[str, ...]] = ("bias_correction", "amsgrad")

    def __init__(
        self,
        learning_rate: Any = 1e-4,
        beta_1: float = 0.9,
        beta_2: Any = 0.999,
        epsilon: Any = 1e-8,
        *,
        total_steps: int | None = None,
        delay: float = 0.0,
        final_beta_1: float = 0.0,
        bias_correction: bool = True,
        amsgrad: bool = False,
        jit_compile: bool | str = "auto",
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, total_steps=total_steps, jit_compile=jit_compile, **kwargs)
        self.beta_1 = demon_schedule("beta_1", beta_1, final_beta_1, delay)
        self.beta_2, self.epsilon = beta_2, epsilon
        self.bias_correction = check_choice("bias_correction", bias_correction)
        self.amsgrad = check_choice("amsgrad", amsgrad)

    def slots(self) -> dict[str, float]:
        return moment_slots(self.amsgrad)

    def prepare(self, h: Values) -> None:
        # Correcting two scalars spares a pass over the squares.
        scale = ops.sqrt(filled_share(h.beta_2, h)) if self.bias_correction else 1
        h.corrected_rate, h.corrected_epsilon = h.learning_rate * scale, h.epsilon * scale

    def rule(self, w: Tensor, g: Tensor, slots: Slots, h: Values) -> tuple[Tensor, Slots]:
        m = h.beta_1 * slots["momentum"] + summable(g)
        square, squares = second_moment(g, slots, h)
        size = root(square, h.corrected_epsilon, epsilon_inside=not self.bias_correction)
        return w - h.corrected_rate * (m / size), {"momentum": m, **squares}
