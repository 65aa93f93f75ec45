"""All the hyperparameters of one optimizer."""

from collections.abc import Callable, ItemsView
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_demon.backends.variables import Variables
from keras_demon.hyperparameters.clock import Clock
from keras_demon.hyperparameters.sources import (
    Binding,
    describe,
    form_of,
    is_foreign,
    numbers_in,
    parts_of,
)
from keras_demon.tensors import Tensor, Variable, working_dtype


class Hyperparameters:
    """Holds each one in a variable, and works out their values for a step.

    Args:
        missing_slots: Gives the slots that the rule asks for now, and was built without.
    """

    def __init__(
        self, clock: Clock, variables: Variables, missing_slots: Callable[[], set[str]]
    ) -> None:
        self.clock, self._variables, self._missing_slots = clock, variables, missing_slots
        self._by_name: dict[str, Binding] = {}
        self.constructed: dict[str, str] = {}  # Each hyperparameter as it was first given.
        self.rate_scale = 1.0

    def __getitem__(self, name: str) -> Binding:
        return self._by_name[name]

    def __contains__(self, name: str) -> bool:
        return name in self._by_name

    def items(self) -> ItemsView[str, Binding]:
        return self._by_name.items()

    @property
    def needing_horizon(self) -> list[str]:
        return [name for name, binding in self.items() if binding.needs_horizon]

    @property
    def decaying(self) -> list[str]:
        """Those that the end of the horizon leaves below their highest."""
        return [n for n in self.needing_horizon if any(x[-1] < x.max() for x in self._outlines(n))]

    @property
    def warms_up(self) -> bool:
        return any(rates[0] < rates[1] for rates in self._outlines("learning_rate"))

    def _outlines(self, name: str) -> list[np.ndarray]:
        """The course of each of its schedules that has the horizon, to the end."""
        parts = parts_of(self[name].current_source())
        steps = np.arange(1001, dtype=working_dtype())
        curves = (part(steps, 1000) for part in parts if getattr(part, "needs_horizon", False))
        return [np.broadcast_to(ops.convert_to_numpy(curve), steps.shape) for curve in curves]

    def assign(self, name: str, source: Any, fixed_form: bool = False) -> None:
        old = self._by_name.get(name)
        if old is None and source is None:
            return
        self.constructed.setdefault(name, describe(source))
        if old and source is not None and form_of(source) == form_of(old.source):
            self._change_numbers(name, old, source)
            return
        if old and old.is_scheduled and not any(map(callable, parts_of(source))):
            raise TypeError(
                f"`{name}` follows the schedule {describe(old.current_source())}, so it cannot be "
                f"set to {source}. Assign another schedule of that kind, or construct an "
                "optimizer with a number for it (keras_demon.SGD and Adam take any mixture)."
            )
        if self._variables.are_final or (old and fixed_form):
            raise TypeError(
                f"`{name}` cannot change from {describe(old and old.source)} to "
                f"{describe(source)} on this optimizer: only its numbers can. Construct a new one."
            )
        if old and self._by_name.pop(name).variable is not None:
            self._variables.remove(old.variable)
        if source is not None:
            self._by_name[name] = Binding(source, self._make_variable(name, source))

    def _make_variable(self, name: str, source: Any) -> Variable | None:
        if is_foreign(source) or numbers_in(source).size == 0:
            return None
        return self._variables.add(name, numbers_in(source), working_dtype())

    def _change_numbers(self, name: str, binding: Binding, source: Any) -> None:
        before, binding.source = binding.source, source
        if missing := self._missing_slots():
            binding.source = before
            raise ValueError(
                f"{name}={source} needs the slot {missing.pop()!r}, which this optimizer left out "
                f"because it was built with {name}={before}. Construct it with a non-zero value."
            )
        if binding.variable is not None:
            binding.variable.assign(numbers_in(source))

    # For a step.

    def foreign_values(self) -> dict[str, Tensor]:
        """Keras schedules and functions are user code: they run outside the compiled update."""
        calls = self.clock.calls
        return {name: x.call_foreign(calls) for name, x in self.items() if is_foreign(x.source)}

    def inputs(self, read: Callable[[Variable], Any], *names: str) -> tuple[list[Any], Any]:
        """What `evaluate` needs for those `names` (or all) that are not foreign."""
        return list(map(read, self.clock.variables)), {
            name: None if x.variable is None else read(x.variable)
            for name, x in self.items()
            if not is_foreign(x.source) and (name in names or not names)
        }

    def evaluate(self, counts: list[Tensor], numbers: dict[str, Tensor]) -> dict[str, Any]:
        """The values for the next update, with its number."""
        position, updates = self.clock.position(*counts), self.clock.updates(counts[0])
        values = {name: self[name].evaluate(held, *position) for name, held in numbers.items()}
        return values | {"step": ops.cast(updates, working_dtype()) + 1, "_updates": updates}

    def now(self) -> dict[str, Any]:
        """All that `evaluate` gives, outside a step."""
        return self.evaluate(*self.inputs(ops.convert_to_tensor)) | self.foreign_values()

    # For the user.

    def value(self, name: str) -> Any:
        """What the optimizer's attribute gives: floats, or tensors inside a compiled function."""
        if name not in self:
            return None
        binding = self[name]
        if is_foreign(binding.source):
            value = binding.call_foreign(self.clock.calls)
        elif isinstance(binding.source, float):
            value = binding.variable
        else:
            value = self.evaluate(*self.inputs(ops.convert_to_tensor, name))[name]
        if name == "learning_rate":  # As in Keras, where `learning_rate.assign` is in common use.
            return value

        def plain(part: Tensor) -> Any:
            tensor = ops.convert_to_tensor(part)
            concrete = self._variables.backend.is_concrete(tensor)
            return float(str(ops.convert_to_numpy(tensor))) if concrete else tensor

        return keras.tree.map_structure(plain, value)

    def preview(self, total_steps: int) -> dict[str, np.ndarray]:
        steps, window = np.arange(total_steps), self.clock.window()

        def over_run(binding: Binding, part: Any) -> np.ndarray:
            if is_foreign(part):
                values = (binding.call_foreign(step) for step in range(total_steps))
                return np.array(list(map(ops.convert_to_numpy, values)))
            if callable(part):
                return part.values(total_steps)[steps - steps % window]
            return np.full(total_steps, part, working_dtype())

        curves = {}
        for name, binding in self.items():
            source = binding.current_source()
            columns = [over_run(binding, part) for part in parts_of(source)]
            curves[name] = np.stack(columns, axis=1) if isinstance(source, tuple) else columns[0]
        return curves
