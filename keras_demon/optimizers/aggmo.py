"""Aggregated momentum."""

from collections.abc import Sequence
from typing import Any

from keras_demon.checks import MOMENTUM
from keras_demon.hyperparameters.declarations import Hyperparameter
from keras_demon.optimizer import Optimizer
from keras_demon.optimizers.moments import summable
from keras_demon.registry import register
from keras_demon.rule import Slots, Values
from keras_demon.tensors import Tensor


@register("aggmo")
class AggMo(Optimizer):
    """The mean of several momenta, which damp one another (Lucas et al., arXiv 1804.00325).

        v[i] = betas[i] * v[i] + g
        w -= learning_rate * mean(v)

    With the default betas, start from a third of the rate of SGD with momentum 0.9. Each beta
    takes a schedule of its own, and costs one slot.

    >>> decay = keras_demon.schedules.Demon(0.99)
    >>> keras_demon.AggMo(0.03, betas=(0, 0.9, decay), total_steps=1000).betas
    (0.0, 0.9, 0.99)
    """

    betas = Hyperparameter(MOMENTUM, several=True)
    elementwise = True
    momentum_name = "betas"

    def __init__(
        self, learning_rate: Any = 0.01, betas: Sequence[Any] = (0.0, 0.9, 0.99), **kwargs: Any
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self.betas = betas

    def slots(self) -> dict[str, float]:
        return {f"velocity_{i}": 0.0 for i in range(len(self.hyperparameters["betas"].source))}

    def rule(self, w: Tensor, g: Tensor, slots: Slots, h: Values) -> tuple[Tensor, Slots]:
        g, rate = summable(g), h.learning_rate / len(slots)
        new = {name: beta * v + g for (name, v), beta in zip(slots.items(), h.betas, strict=True)}
        for v in new.values():
            w = w - rate * v
        return w, new
