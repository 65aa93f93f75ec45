"""Partially adaptive momentum estimation."""

from typing import Any, ClassVar

from keras import ops

from keras_demon.checks import Interval
from keras_demon.hyperparameters.declarations import Hyperparameter
from keras_demon.optimizers.adam import Adam
from keras_demon.optimizers.moments import NEGLIGIBLE
from keras_demon.registry import register
from keras_demon.rule import Values
from keras_demon.tensors import Tensor


@register("padam")
class Padam(Adam):
    """AMSGrad with a weaker denominator (Chen et al., arXiv 1806.06763).

        w -= corrected_rate * m / (sqrt(highest s) + epsilon) ** (2 * partial)

    `partial` = 0.5 is AMSGrad, and 0 is SGD on averaged gradients. The smaller it is, the larger
    the rate must be: tune the two together, with `partial` among 1/4, 1/8 and 1/16.

    >>> keras_demon.Padam(0.01, partial=0.25).partial
    0.25
    """

    partial = Hyperparameter(Interval(0, 0.5, "[]"))
    elementwise = True
    options = ()
    presets: ClassVar = {}

    def __init__(
        self,
        learning_rate: Any = 0.1,
        beta_1: Any = 0.9,
        beta_2: Any = 0.999,
        partial: Any = 0.125,
        epsilon: Any = 1e-8,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, beta_1, beta_2, epsilon, True, **kwargs)
        self.partial = partial

    def prepare(self, h: Values) -> None:
        super().prepare(h)
        matches = [ops.cast(h.partial == p, h.partial.dtype) for p in (1 / 4, 1 / 8, 1 / 16)]
        h.is_usual, h.matches = sum(matches), [match + NEGLIGIBLE for match in matches]
        h.exponent = -2 * h.partial - NEGLIGIBLE

    def direction(self, m: Tensor, size: Tensor, h: Values) -> Tensor:
        # XLA vectorises exp and log on a CPU, but not a power with a run-time exponent.
        by_logarithm = ops.exp(h.exponent * ops.log(size))
        # The usual values need only roots. XLA skips the logarithm only if `where` comes once.
        root = ops.sqrt(size)
        chosen = h.matches[0] * size + h.matches[1] * root + h.matches[2] * ops.sqrt(root)
        return m * ops.where(h.is_usual > 0, ops.rsqrt(chosen), by_logarithm)
