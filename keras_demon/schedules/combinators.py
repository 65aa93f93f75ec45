"""Schedules made of other schedules. A plain number stands for a constant."""

import math
from collections.abc import Sequence
from itertools import pairwise

from keras import ops

from keras_demon.checks import BELOW_ONE, POSITIVE, Interval
from keras_demon.schedules.schedule import Part, Schedule, check_part, levels_of, piece, value_at
from keras_demon.tensors import Tensor

# In float32, 0.1 * 30 is above 3; without slack, a breakpoint could come one step late.
_SLACK = 1 + 2**-22


@piece
class Join(Schedule):
    """Runs `parts` in turn, each over its own stretch; `boundaries` are shares of the run.

    >>> from keras_demon.schedules import Join, Linear
    >>> Join([Linear(0, 1), 1, 0.1], [0.4, 0.8]).values(5)
    array([0. , 0.5, 1. , 1. , 0.1], dtype=float32)
    """

    parts: Sequence[Part]
    boundaries: Sequence[float]

    def __post_init__(self) -> None:
        inside = Interval(0, 1, "()")
        self.parts = tuple(check_part("parts", part) for part in self.parts)
        self.boundaries = tuple(inside.check("boundaries", share) for share in self.boundaries)
        rising = all(a < b for a, b in pairwise(self.boundaries))
        if not rising or len(self.parts) != len(self.boundaries) + 1:
            raise ValueError(
                "`boundaries` must rise, and be one fewer than `parts`. "
                f"Received: boundaries={self.boundaries} for {len(self.parts)} parts"
            )

    def at(self, step: Tensor, horizon: Tensor) -> Tensor:
        edges = [0 * horizon, *(share * horizon for share in self.boundaries), horizon]
        value = None
        for part, (start, end) in zip(self.parts, pairwise(edges), strict=True):
            own = value_at(part, step - start, end - start)
            value = own if value is None else ops.where(step * _SLACK >= start, own, value)
        return value

    def levels(self) -> tuple[float, ...]:
        return tuple(level for part in self.parts for level in levels_of(part))


@piece
class Delay(Schedule):
    """Holds the first value of `schedule` for a share of the run, then runs it in the rest.

    >>> from keras_demon.schedules import Delay, Join
    >>> Delay(Join([2, 1], [0.5]), 0.5).values(4)
    array([2., 2., 2., 1.], dtype=float32)
    """

    schedule: Part
    share: float

    def __post_init__(self) -> None:
        self.schedule = check_part("schedule", self.schedule)
        self.share = BELOW_ONE.check("share", self.share)

    def at(self, step: Tensor, horizon: Tensor) -> Tensor:
        start = self.share * horizon
        return value_at(self.schedule, ops.relu(step * _SLACK - start), horizon - start)

    def levels(self) -> tuple[float, ...]:
        return levels_of(self.schedule)


@piece
class Scale(Schedule):
    """`schedule` times a constant.

    >>> from keras_demon.schedules import Linear, Scale
    >>> Scale(Linear(1.0), 4).values(4)
    array([4., 3., 2., 1.], dtype=float32)
    """

    schedule: Part
    factor: float

    def __post_init__(self) -> None:
        self.schedule = check_part("schedule", self.schedule)
        self.factor = POSITIVE.check("factor", self.factor)

    @property
    def needs_horizon(self) -> bool:
        return isinstance(self.schedule, Schedule) and self.schedule.needs_horizon

    def at(self, step: Tensor, horizon: Tensor) -> Tensor:
        return self.factor * value_at(self.schedule, step, horizon)

    def levels(self) -> tuple[float, ...]:
        return tuple(self.factor * level for level in levels_of(self.schedule))


@piece
class Repeat(Schedule):
    """Runs `schedule` several `times`, each time `factor` times as high as the last.

    If `times` is not whole, the last round is cut short.

    >>> from keras_demon.schedules import Linear, Repeat
    >>> Repeat(Linear(1.0), 2, factor=0.5).values(4)
    array([1.  , 0.5 , 0.5 , 0.25], dtype=float32)
    """

    schedule: Part
    times: float
    factor: float = 1.0

    def __post_init__(self) -> None:
        self.schedule = check_part("schedule", self.schedule)
        self.times = POSITIVE.check("times", self.times)
        self.factor = Interval(0, 1, "(]").check("factor", self.factor)

    def at(self, step: Tensor, horizon: Tensor) -> Tensor:
        step, length = ops.minimum(step, horizon), horizon / self.times
        done = ops.minimum(ops.floor(step * _SLACK / length), ops.ceil(self.times / _SLACK) - 1)
        return ops.power(self.factor, done) * value_at(self.schedule, step - done * length, length)

    def levels(self) -> tuple[float, ...]:
        scales = (1, self.factor ** (math.ceil(self.times) - 1))
        return tuple(scale * level for scale in scales for level in levels_of(self.schedule))


@piece
class Staircase(Schedule):
    """Follows `schedule` in equal `stairs`: give the number of epochs to change once an epoch.

    >>> from keras_demon.schedules import Linear, Staircase
    >>> Staircase(Linear(1.0), 2).values(4)
    array([1. , 1. , 0.5, 0.5], dtype=float32)
    """

    schedule: Part
    stairs: float

    def __post_init__(self) -> None:
        self.schedule = check_part("schedule", self.schedule)
        self.stairs = POSITIVE.check("stairs", self.stairs)

    def at(self, step: Tensor, horizon: Tensor) -> Tensor:
        length = horizon / self.stairs
        stair = ops.floor(ops.minimum(step, horizon) * _SLACK / length)
        return value_at(self.schedule, stair * length, horizon)

    def levels(self) -> tuple[float, ...]:
        return levels_of(self.schedule)
