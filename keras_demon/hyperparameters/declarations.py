"""The attributes through which an optimizer's hyperparameters are read and set."""

import dataclasses
from typing import Any, Protocol

import numpy as np

from keras_demon.checks import Interval
from keras_demon.hyperparameters.sources import is_foreign
from keras_demon.hyperparameters.values import Hyperparameters
from keras_demon.schedules.schedule import Schedule, levels_of
from keras_demon.tensors import working_dtype


class Tunable(Protocol):
    hyperparameters: Hyperparameters

    @property
    def momentum_name(self) -> str | None: ...


class Hyperparameter:
    """Declares an optimizer's attribute that takes a number or a schedule.

    Reading gives the value for the next step. Assigning takes effect at once, in compiled
    programs too.

    Args:
        allowed: The values that it may take, at any step.
        optional: None turns it off.
        several: It is a sequence, with a number or a schedule in each place.
        fixed_form: It must stay the kind of schedule that the constructor made.
    """

    def __init__(
        self,
        allowed: Interval,
        *,
        optional: bool = False,
        several: bool = False,
        fixed_form: bool = False,
    ) -> None:
        self.allowed, self.optional = allowed, optional
        self.several, self.fixed_form = several, fixed_form

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, optimizer: Tunable | None, owner: type | None = None) -> Any:
        return self if optimizer is None else optimizer.hyperparameters.value(self.name)

    def __set__(self, optimizer: Tunable, value: Any) -> None:
        optimizer.hyperparameters.assign(self.name, self._check(value), self.fixed_form)

    def _check(self, value: Any) -> Any:
        if value is None and self.optional:
            return None
        if not self.several:
            return value if is_foreign(value) else self._check_part(value)
        if isinstance(value, str) or not hasattr(value, "__len__") or len(value) == 0:
            raise ValueError(
                f"`{self.name}` must be a sequence with at least one entry. "
                f"Received: {self.name}={value!r}"
            )
        return tuple(self._check_part(part) for part in value)

    def _check_part(self, part: Any) -> Any:
        for level in levels_of(part):
            number = self.allowed.check(self.name, level)
            # Guards against a value such as 0.99999999, which float32 makes 1.
            self.allowed.check(f"{working_dtype()}({self.name})", np.array(number, working_dtype()))
        return part if isinstance(part, Schedule) else float(part)


class ScheduleField:
    """Declares an attribute that reads and sets one field of the momentum's schedule."""

    def __init__(self, field: str) -> None:
        self._field = field

    def __get__(self, optimizer: Tunable | None, owner: type | None = None) -> Any:
        if optimizer is None:
            return self
        return getattr(momentum_schedule(optimizer), self._field)

    def __set__(self, optimizer: Tunable, value: float) -> None:
        changed = dataclasses.replace(momentum_schedule(optimizer), **{self._field: value})
        setattr(optimizer, str(optimizer.momentum_name), changed)


def momentum_schedule(optimizer: Tunable) -> Any:
    return optimizer.hyperparameters[str(optimizer.momentum_name)].current_source()
