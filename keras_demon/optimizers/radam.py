"""Rectified Adam."""

import math
from typing import Any, ClassVar

from keras import ops

from keras_demon.checks import Interval
from keras_demon.hyperparameters.declarations import Hyperparameter
from keras_demon.optimizers.adam import Adam
from keras_demon.optimizers.moments import NEGLIGIBLE, average, filled_share, second_moment
from keras_demon.registry import register
from keras_demon.rule import Slots, Values
from keras_demon.tensors import Tensor


@register("radam")
class RAdam(Adam):
    """Adam with a warm-up of its own (arXiv 1908.03265), as tensorflow-addons' `RectifiedAdam`.

    **`total_steps` is only the horizon here.** There it also turned on a schedule of the rate.

        R = 2 / (1 - beta_2) - 1
        r = R - 2 * t * beta_2**t / (1 - beta_2**t)
        w -= learning_rate * m_hat                               # while r < sma_threshold
        h = sqrt((r - 4) * (r - 2) * R / ((R - 4) * (R - 2) * r))
        w -= learning_rate * h * m_hat / (sqrt(s_hat) + epsilon)    # from then on

    >>> model.compile(keras_demon.RAdam(1e-3), loss="mse")
    """

    sma_threshold = Hyperparameter(Interval(4, math.inf, "[)"))
    elementwise = True
    presets: ClassVar = {}

    def __init__(self, *args: Any, sma_threshold: Any = 5.0, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.sma_threshold = sma_threshold

    def prepare(self, h: Values) -> None:
        longest = 2 / (1 - h.beta_2) - 1
        r = _length_of_average(h.beta_2, h.step, longest)
        ready = ops.greater(r, h.sma_threshold)
        squared = (r - 4) * (r - 2) * longest / ((longest - 4) * (longest - 2) * r)
        rate = h.learning_rate / filled_share(h.beta_1, h)
        h.corrected_rate = rate * ops.sqrt(ops.where(ready, squared, 1.0))
        # Until it is ready, the divisor is 1.
        h.root_scale = ops.where(ready, ops.rsqrt(filled_share(h.beta_2, h)), NEGLIGIBLE)
        h.offset = ops.where(ready, h.epsilon, 1.0)

    def rule(self, w: Tensor, g: Tensor, slots: Slots, h: Values) -> tuple[Tensor, Slots]:
        m = average(slots["momentum"], g, h.beta_1)
        square, squares = second_moment(g, slots, h)
        size = ops.sqrt(square) * h.root_scale + h.offset
        return w - h.corrected_rate * (m / size), {"momentum": m, **squares}


def _length_of_average(beta: Tensor, step: Tensor, longest: Tensor) -> Tensor:
    """The paper's r. As printed, it is at first the difference of two numbers near 2,000."""

    def langevin(x: Tensor) -> Tensor:
        return x * (1 / 3 - x * x * (1 / 45 - x * x * (2 / 945 - x * x / 4725)))

    rate = -ops.log1p(beta - 1)
    early = step + langevin(rate / 2) - step * langevin(rate * step / 2)
    return ops.where(ops.less(rate * step, 1), early, longest - 2 * step / ops.expm1(rate * step))
