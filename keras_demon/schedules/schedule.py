"""What every schedule shares: evaluation, saving, and access to the numbers in it."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any, Self, TypeAlias, TypeVar, dataclass_transform

import keras
import numpy as np
from keras import ops

from keras_demon.checks import FINITE, check_count
from keras_demon.tensors import Tensor, working_dtype

T = TypeVar("T")


@dataclass_transform()
def piece(cls: type[T]) -> type[T]:
    """Declare a schedule: a dataclass of numbers and other schedules that Keras can save."""
    return keras.saving.register_keras_serializable("keras_demon")(dataclasses.dataclass(cls))


class Schedule(keras.optimizers.schedules.LearningRateSchedule):
    """A hyperparameter as a function of the step and the horizon.

    A keras-demon optimizer supplies its own horizon. For a stock optimizer, use `over`.

    >>> rate = keras_demon.schedules.Linear(0.1)
    >>> round(float(rate(25, total_steps=100)), 4)
    0.075
    >>> optimizer = keras.optimizers.SGD(rate.over(100))
    """

    def at(self, step: Tensor, horizon: Tensor) -> Tensor:
        """The value at `step`. The fields may hold tensors here, so never branch on them."""
        raise NotImplementedError

    def levels(self) -> tuple[float, ...]:
        """Values that include the lowest and the highest that the schedule takes."""
        raise NotImplementedError

    @property
    def needs_horizon(self) -> bool:
        return True

    def __call__(self, step: Any, total_steps: int | None = None) -> Tensor:
        if total_steps is None and self.needs_horizon:
            raise ValueError(
                f"{self} needs the length of the run. Pass `schedule.over(total_steps)` to a "
                "stock Keras optimizer, or call `schedule(step, total_steps)`."
            )
        horizon = 1 if total_steps is None else check_count("total_steps", total_steps)

        def as_tensor(number: Any) -> Tensor:
            return ops.cast(ops.convert_to_tensor(number), working_dtype())

        with_tensors = map_numbers(lambda x: ops.convert_to_tensor(x, working_dtype()), self)
        return with_tensors.at(as_tensor(step), as_tensor(horizon))

    def over(self, total_steps: int) -> "Over":
        """This schedule with a horizon of its own, which any Keras optimizer accepts."""
        return Over(self, total_steps)

    def values(self, total_steps: int) -> np.ndarray:
        """The value at each step of a run."""
        steps = np.arange(check_count("total_steps", total_steps), dtype=working_dtype())
        return np.broadcast_to(ops.convert_to_numpy(self(steps, total_steps)), steps.shape).copy()

    def plot(self, total_steps: int = 1000, axes: Any = None) -> Any:
        """Draw the schedule on Matplotlib axes (by default the current ones), and return them."""
        from matplotlib import pyplot

        axes = axes or pyplot.gca()
        axes.plot(self.values(total_steps), label=repr(self))
        axes.set_xlabel("step")
        return axes

    def get_config(self) -> dict[str, Any]:
        return {name: keras.saving.serialize_keras_object(x) for name, x in _fields(self).items()}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**{name: keras.saving.deserialize_keras_object(x) for name, x in config.items()})


Part: TypeAlias = Schedule | float


@piece
class Over(Schedule):
    """`schedule` run over a fixed number of steps, whatever the optimizer's horizon."""

    schedule: Schedule
    total_steps: int

    def __post_init__(self) -> None:
        self.total_steps = check_count("total_steps", self.total_steps)

    @property
    def needs_horizon(self) -> bool:
        return False

    def at(self, step: Tensor, horizon: Tensor) -> Tensor:
        return self.schedule.at(step, self.total_steps)

    def levels(self) -> tuple[float, ...]:
        return self.schedule.levels()


def _fields(schedule: Any) -> dict[str, Any]:
    return {field.name: getattr(schedule, field.name) for field in dataclasses.fields(schedule)}


def map_numbers(function: Callable[[Any], Any], source: Any) -> Any:
    """A copy of a number, schedule or tuple of them, with `function` applied to each number."""
    if isinstance(source, tuple):
        return tuple(map_numbers(function, part) for part in source)
    if not isinstance(source, Schedule):
        return function(source)
    mapped = copy.copy(source)  # Not through the constructor: its checks cannot read tensors.
    for name, part in _fields(source).items():
        setattr(mapped, name, map_numbers(function, part))
    return mapped


def check_part(name: str, part: Any) -> Part:
    return part if isinstance(part, Schedule) else FINITE.check(name, part)


def value_at(part: Part, step: Tensor, horizon: Tensor) -> Tensor:
    return part.at(step, horizon) if isinstance(part, Schedule) else part


def levels_of(part: Part) -> tuple[float, ...]:
    return part.levels() if isinstance(part, Schedule) else (part,)
