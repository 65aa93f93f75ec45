"""Where a hyperparameter comes from. Each number, also inside a schedule, is in a variable."""

import json
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_demon.schedules.schedule import Schedule, map_numbers, value_at
from keras_demon.tensors import Tensor, Variable, working_dtype


def is_foreign(source: Any) -> bool:
    """Whether `source` is a Keras schedule or a function, whose numbers we cannot reach."""
    return callable(source) and not isinstance(source, Schedule)


def parts_of(source: Any) -> tuple[Any, ...]:
    return source if isinstance(source, tuple) else (source,)


def numbers_in(source: Any) -> np.ndarray:
    found: list[float] = []
    map_numbers(found.append, source)
    return np.array(found[0] if isinstance(source, float) else found)


def describe(source: Any) -> str:
    """A text that is equal for equal sources, in any process."""
    if not is_foreign(source):
        return repr(source)
    if not isinstance(source, keras.optimizers.schedules.LearningRateSchedule):
        return getattr(source, "__qualname__", type(source).__qualname__)
    try:
        return type(source).__name__ + json.dumps(source.get_config(), default=str)
    except NotImplementedError:
        return type(source).__name__


def form_of(source: Any) -> str:
    """What stays fixed in a compiled program: everything about a source but its numbers."""
    if not is_foreign(source):
        return repr(map_numbers(lambda _: 0, source))
    is_stock = type(source).__module__.startswith("keras.")
    return describe(source) if is_stock else f"{describe(source)} at {id(source)}"


@dataclass
class Binding:
    """A number, a schedule or a tuple of those, and the variable that holds its numbers."""

    source: Any
    variable: Variable  # None if the source is foreign or holds no number.

    @property
    def is_scheduled(self) -> bool:
        return any(map(callable, parts_of(self.source)))

    @property
    def needs_horizon(self) -> bool:
        return any(isinstance(x, Schedule) and x.needs_horizon for x in parts_of(self.source))

    def evaluate(self, numbers: Tensor, calls: Tensor, step: Tensor, horizon: Tensor) -> Any:
        """The value, given the variable's `numbers`. Schedules with no horizon follow `calls`."""
        if isinstance(self.source, float):
            return numbers
        unstacked = iter(() if numbers is None else ops.unstack(numbers))
        live = map_numbers(lambda _: next(unstacked), self.source)
        values = tuple(
            value_at(part, step if getattr(part, "needs_horizon", False) else calls, horizon)
            for part in parts_of(live)
        )
        return values if isinstance(live, tuple) else values[0]

    def call_foreign(self, calls: Any) -> Tensor:
        takes_step = isinstance(self.source, keras.optimizers.schedules.LearningRateSchedule)
        value = self.source(calls) if takes_step else self.source()
        return ops.convert_to_tensor(value, working_dtype())

    def current_source(self) -> Any:
        """The source with the numbers that the variable holds now."""
        if self.variable is None:
            return self.source
        held = iter(np.ravel(self.variable.numpy()))

        def refresh(given: float) -> float:
            now = next(held)
            # The shortest text that round-trips: 0.9, where float(now) is 0.899999976.
            return given if now == now.dtype.type(given) else float(str(now))

        return map_numbers(refresh, self.source)
