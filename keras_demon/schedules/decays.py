"""Schedules that go from one value to another over the horizon."""

import math
from typing import ClassVar

from keras import ops

from keras_demon.checks import BELOW_ONE, FINITE, MOMENTUM, POSITIVE, Interval
from keras_demon.schedules.schedule import Schedule, piece
from keras_demon.tensors import Tensor


@piece
class Decay(Schedule):
    """Holds `initial` for the share `delay` of the run, then moves to `final` and stays there.

    With t the step and T the horizon, the share of the decay still to come is
    `p = clip((1 - t/T) / (1 - delay), 0, 1)`.
    """

    initial: float
    final: float = 0.0
    delay: float = 0.0

    allowed: ClassVar[Interval] = FINITE

    def __post_init__(self) -> None:
        self.initial = self.allowed.check("initial", self.initial)
        self.final = self.allowed.check("final", self.final)
        self.delay = BELOW_ONE.check("delay", self.delay)

    def shape(self, p: Tensor) -> Tensor:
        """The value when the share `p` of the decay is still to come."""
        raise NotImplementedError

    def at(self, step: Tensor, horizon: Tensor) -> Tensor:
        p = (horizon - step) / (horizon * (1 - self.delay))
        # Exactly `initial` during the delay, so that runs agree until their decays start.
        return ops.where(p >= 1, self.initial, self.shape(ops.relu(p)))

    def levels(self) -> tuple[float, ...]:
        return self.initial, self.final

    def _blend(self, share: Tensor) -> Tensor:
        return share * self.initial + (1 - share) * self.final


@piece
class Demon(Decay):
    """Decaying momentum (Chen et al., arXiv 1910.04952).

    The total effect that a gradient has on later steps, `beta / (1 - beta)`, falls linearly:

        odds = p * initial / (1 - initial) + (1 - p) * final / (1 - final)
        beta = odds / (1 + odds)

    Momentum so stays high for most of the run and drops at the very end: let the run finish.

    >>> keras_demon.schedules.Demon(0.9).values(4).round(2)
    array([0.9 , 0.87, 0.82, 0.69], dtype=float32)
    """

    allowed = MOMENTUM

    def shape(self, p: Tensor) -> Tensor:
        odds = p * self.initial / (1 - self.initial) + (1 - p) * self.final / (1 - self.final)
        return odds / (1 + odds)


@piece
class Linear(Decay):
    """`final + (initial - final) * p`. It rises if `final` is the larger.

    >>> keras_demon.schedules.Linear(1.0, delay=0.5).values(4)
    array([1. , 1. , 1. , 0.5], dtype=float32)
    """

    def shape(self, p: Tensor) -> Tensor:
        return self._blend(p)


@piece
class Cosine(Decay):
    """`final + (initial - final) * (1 - cos(pi * p)) / 2`.

    >>> keras_demon.schedules.Cosine(1.0).values(3).round(2)
    array([1.  , 0.75, 0.25], dtype=float32)
    """

    def shape(self, p: Tensor) -> Tensor:
        return self._blend(ops.square(ops.sin(p * (math.pi / 2))))


@piece
class REX(Decay):
    """`final + (initial - final) * p / (0.5 + 0.5 * p)` (Chen et al., arXiv 2107.04197).

    >>> keras_demon.schedules.REX(1.0).values(3).round(2)
    array([1. , 0.8, 0.5], dtype=float32)
    """

    def shape(self, p: Tensor) -> Tensor:
        return self._blend(2 * p / (1 + p))


@piece
class Exponential(Decay):
    """`initial * (final / initial) ** (1 - p)`. Both ends must be given, and positive.

    >>> keras_demon.schedules.Exponential(1.0, 0.01).values(2).round(2)
    array([1. , 0.1], dtype=float32)
    """

    allowed = POSITIVE

    def shape(self, p: Tensor) -> Tensor:
        return self.initial * ops.power(self.final / self.initial, 1 - p)
