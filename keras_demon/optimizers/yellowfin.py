"""YellowFin: SGD that tunes its own learning rate and momentum."""

from typing import Any

import numpy as np
from keras import ops

from keras_demon.checks import BELOW_ONE, MOMENTUM, check_count
from keras_demon.hyperparameters.declarations import Hyperparameter
from keras_demon.optimizer import Optimizer
from keras_demon.optimizers.moments import average, capped, filled_share
from keras_demon.registry import register
from keras_demon.rule import Slots, Values
from keras_demon.tensors import Tensor, working_dtype

_TINY = 1e-18  # Keeps quotients finite when gradients vanish; its square still fits float32.
_AVERAGES = ("log_low", "log_high", "square", "norm", "distance", "learning_rate", "momentum")


@register("yellowfin")
class YellowFin(Optimizer):
    """Momentum SGD that tunes itself (Zhang and Mitliagkas, arXiv 1706.03471).

    With avg() a bias-corrected average that keeps the share `beta`, and |g| the norm of the whole
    model's gradient:

        low, high = exp(avg(log(least, greatest |g|**2 of the last `window` steps)))
        C = avg(|g|**2) - |avg(g)|**2
        D = avg(avg(|g|) / avg(|g|**2))
        x = argmin x**2 * D**2 + (1 - x)**4 * C / low**2
        best momentum = max(x, (sqrt(high) - sqrt(low)) / (sqrt(high) + sqrt(low)))**2
        best rate = (1 - sqrt(best momentum))**2 / low
        v = mu * v - rate * g;  w += v

    `rate` and `mu` start at `learning_rate` and `momentum`, and from the second step on move the
    share `1 - beta` of the way to the best values. The start so fades over about `1 / (1 - beta)`
    steps: tune `learning_rate` as for plain SGD. This variant has no slow start, adaptive
    clipping or correction for sparsity.

    >>> keras_demon.YellowFin(0.1).current_values()
    {'learning_rate': 0.1, 'momentum': 0.0}
    """

    momentum = Hyperparameter(MOMENTUM)
    beta = Hyperparameter(BELOW_ONE)
    elementwise = True
    momentum_name = "momentum"
    options = ("window",)

    def __init__(
        self,
        learning_rate: Any = 0.01,
        momentum: Any = 0.0,
        *,
        beta: Any = 0.999,
        window: int = 20,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self.momentum, self.beta = momentum, beta
        self.window = check_count("window", window)

    def slots(self) -> dict[str, float]:
        return {"velocity": 0.0, "mean": 0.0}

    def statistics(self) -> dict[str, Any]:
        return dict.fromkeys(_AVERAGES, 0.0) | {"start_share": 1.0, "recent": np.zeros(self.window)}

    def observe(self, old: Slots, gradients: list[Tensor], slots: list[Slots], h: Values) -> Slots:
        def squared_norm(tensors: Any) -> Tensor:
            return capped(sum(ops.cast(ops.sum(x * x), working_dtype()) for x in tensors))

        def track(name: str, value: Tensor) -> Tensor:
            new[name] = average(old[name], value, h.beta)
            return new[name] / filled

        filled, is_first = filled_share(h.beta, h), h.step <= 1
        square = squared_norm(gradients) + _TINY
        recent = ops.concatenate([old["recent"][1:], ops.reshape(square, (1,))])
        new = {"recent": ops.where(is_first, square, recent)}
        low = ops.exp(track("log_low", ops.log(ops.min(new["recent"]))))
        high = ops.exp(track("log_high", ops.log(ops.max(new["recent"]))))
        mean_square = track("square", square)
        means = (
            average(own["mean"], g, ops.cast(h.beta, g.dtype))
            for g, own in zip(gradients, slots, strict=True)
        )
        variance = ops.maximum(mean_square - squared_norm(means) / (filled * filled), _TINY)
        distance = track("distance", track("norm", ops.sqrt(square)) / mean_square)

        # y = x - 1 solves y**3 + p*y + p = 0; this form of its root loses no digits.
        scale = ops.clip(distance * low / ops.sqrt(6 * variance), _TINY, 1 / _TINY)  # sqrt(p / 3)
        x = 1 - 2 * scale * ops.sinh(ops.arcsinh(1.5 / scale) / 3)
        root = ops.maximum(x, (ops.sqrt(high) - ops.sqrt(low)) / (ops.sqrt(high) + ops.sqrt(low)))
        keep = ops.where(is_first, ops.ones_like(h.beta), h.beta)  # One gradient has no variance.
        new["start_share"] = keep * old["start_share"]
        for name, best in (("momentum", root * root), ("learning_rate", (1 - root) ** 2 / low)):
            new[name] = average(old[name], best, keep)
            setattr(h, name, new["start_share"] * getattr(h, name) + new[name])
        return new

    def rule(self, w: Tensor, g: Tensor, slots: Slots, h: Values) -> tuple[Tensor, Slots]:
        v = h.momentum * slots["velocity"] - h.learning_rate * g
        return w + v, {"velocity": v, "mean": average(slots["mean"], g, h.beta)}

    def current_values(self) -> dict[str, float]:
        """With the tuned rate and momentum; the attributes give the starting ones."""
        values = super().current_values()
        if self.built:
            held = {name: variable.numpy() for name, variable in self.state.statistics.items()}
            for name in ("learning_rate", "momentum"):
                values[name] = float(held["start_share"] * values[name] + held[name])
        return values
