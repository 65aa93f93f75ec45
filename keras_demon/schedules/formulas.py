"""Schedules with a formula of their own."""

from keras import ops

from keras_demon.checks import FINITE, MOMENTUM, POSITIVE, UNIT
from keras_demon.schedules.schedule import Part, Schedule, check_part, levels_of, piece, value_at
from keras_demon.tensors import Tensor


@piece
class EffectiveRate(Schedule):
    """`learning_rate / (1 - momentum)`: what plain SGD needs to move as far as SGD with momentum.

    >>> from keras_demon.schedules import Demon, EffectiveRate
    >>> EffectiveRate(0.1, Demon(0.9)).values(2).round(2)
    array([1.  , 0.55], dtype=float32)
    """

    learning_rate: float
    momentum: Part

    def __post_init__(self) -> None:
        self.learning_rate = FINITE.check("learning_rate", self.learning_rate)
        self.momentum = check_part("momentum", self.momentum)
        for level in levels_of(self.momentum):
            MOMENTUM.check("momentum", level)

    @property
    def needs_horizon(self) -> bool:
        return isinstance(self.momentum, Schedule) and self.momentum.needs_horizon

    def at(self, step: Tensor, horizon: Tensor) -> Tensor:
        return self.learning_rate / (1 - value_at(self.momentum, step, horizon))

    def levels(self) -> tuple[float, ...]:
        return tuple(self.learning_rate / (1 - level) for level in levels_of(self.momentum))


@piece
class Theorem1(Schedule):
    """`(t + 1) / (t * (t + 2))` with t counted from 1: the momentum in Demon's convergence proof.

    >>> keras_demon.schedules.Theorem1().values(2).round(3)
    array([0.667, 0.375], dtype=float32)
    """

    @property
    def needs_horizon(self) -> bool:
        return False

    def at(self, step: Tensor, horizon: Tensor) -> Tensor:
        t = step + 1
        return (t + 1) / (t * (t + 2))

    def levels(self) -> tuple[float, ...]:
        return 0.0, 2 / 3


@piece
class Cyclical(Schedule):
    """Smith's cyclical rate: up to `maximal` in `step_size` steps and down again, without end.

    The triangle's height shrinks by `cycle_factor` each cycle and by `step_factor` each step.

    >>> keras_demon.schedules.Cyclical(0, 1, step_size=1, cycle_factor=0.5).values(4)
    array([0. , 1. , 0. , 0.5], dtype=float32)
    """

    initial: float
    maximal: float
    step_size: float
    cycle_factor: float = 1.0
    step_factor: float = 1.0

    def __post_init__(self) -> None:
        self.initial = FINITE.check("initial", self.initial)
        self.maximal = FINITE.check("maximal", self.maximal)
        self.step_size = POSITIVE.check("step_size", self.step_size)
        self.cycle_factor = UNIT.check("cycle_factor", self.cycle_factor)
        self.step_factor = UNIT.check("step_factor", self.step_factor)

    @property
    def needs_horizon(self) -> bool:
        return False

    def at(self, step: Tensor, horizon: Tensor) -> Tensor:
        cycle = ops.floor(step / (2 * self.step_size))
        triangle = 1 - ops.abs(step / self.step_size - 2 * cycle - 1)
        height = ops.power(self.cycle_factor, cycle) * ops.power(self.step_factor, step)
        return self.initial + (self.maximal - self.initial) * triangle * height

    def levels(self) -> tuple[float, ...]:
        return self.initial, self.maximal
