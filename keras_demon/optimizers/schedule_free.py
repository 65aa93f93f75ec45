"""Schedule-Free AdamW."""

from typing import Any

from keras import ops

from keras_demon.checks import BELOW_ONE, NON_NEGATIVE
from keras_demon.hyperparameters.declarations import Hyperparameter
from keras_demon.optimizer import Optimizer
from keras_demon.optimizers.moments import filled_share, second_moment
from keras_demon.registry import register
from keras_demon.rule import Slots, Values
from keras_demon.tensors import Tensor


@register("schedule-free-adamw")
class ScheduleFreeAdamW(Optimizer):
    """AdamW with an average in place of a decay (arXiv 2405.15682). It needs no horizon.

    It takes gradients at `y`, and evaluates `x`: `fit`, `evaluate` and `predict` swap that in, and
    `fit` refreshes batch norm for it. Try rates from 1 to 10 times AdamW's, with a warm-up.

        a = learning_rate * min(1, t / warmup_steps)
        c = q / (the sum of q so far), where q = (the largest a so far)**2
        s = beta_2 * s + (1 - beta_2) * g**2
        z -= a * (g / (sqrt(s / (1 - beta_2**t)) + epsilon) + weight_decay * y)
        x = (1 - c) * x + c * z
        y = beta_1 * x + (1 - beta_1) * z

    >>> model.compile(keras_demon.ScheduleFreeAdamW(warmup_steps=100), loss="mse")
    """

    beta_1 = Hyperparameter(BELOW_ONE)
    beta_2 = Hyperparameter(BELOW_ONE)
    epsilon = Hyperparameter(NON_NEGATIVE)
    warmup_steps = Hyperparameter(NON_NEGATIVE)
    elementwise = True
    owns_weight_decay = True
    momentum_name = "beta_1"

    def __init__(
        self,
        learning_rate: Any = 0.0025,
        beta_1: Any = 0.9,
        beta_2: Any = 0.999,
        epsilon: Any = 1e-8,
        warmup_steps: Any = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self.beta_1, self.beta_2, self.epsilon = beta_1, beta_2, epsilon
        self.warmup_steps = warmup_steps

    def slots(self) -> dict[str, float]:
        """The weight is y, and `lead` is x - y. From those two z follows."""
        return {"lead": 0.0, "square": 0.0}

    def statistics(self) -> dict[str, Any]:
        return {"highest_rate": 0.0, "total": 0.0}

    def observe(self, old: Slots, gradients: list[Tensor], slots: list[Slots], h: Values) -> Slots:
        highest = ops.maximum(old["highest_rate"], h.learning_rate * _ramp(h))
        total = old["total"] + highest * highest
        h.kept = 1 - ops.divide_no_nan(highest * highest, total)
        return {"highest_rate": highest, "total": total}

    def prepare(self, h: Values) -> None:
        h.ramp, scale = _ramp(h), ops.sqrt(filled_share(h.beta_2, h))
        h.corrected_rate, h.corrected_epsilon = h.learning_rate * h.ramp * scale, h.epsilon * scale

    def rule(self, w: Tensor, g: Tensor, slots: Slots, h: Values) -> tuple[Tensor, Slots]:
        square, squares = second_moment(g, slots, h)
        step = h.corrected_rate * (g / (ops.sqrt(square) + h.corrected_epsilon))
        step = step + (h.shrinkage * h.ramp) * w
        gap = slots["lead"] / (1 - h.beta_1)  # x - z
        new_gap = h.kept * (gap + step)
        w = w - (step + h.beta_1 * (gap - new_gap))
        return w, {"lead": (1 - h.beta_1) * new_gap, **squares}

    def evaluation_weight(self, w: Tensor, slots: Slots, h: Values) -> Tensor:
        return w + slots["lead"]


def _ramp(h: Values) -> Tensor:
    return h.step / ops.maximum(h.step, h.warmup_steps)
