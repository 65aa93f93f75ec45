"""All the hyperparameters of one optimizer."""

from collections.abc import Callable, ItemsView
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_demon.hooks import keras_hooks
from keras_demon.hyperparameters.declarations import (
    Hyperparameter,
    Setting,
    describe,
    form_of,
    is_foreign,
    numbers_in,
    parts_of,
)
from keras_demon.tensors import Tensor, Variable, working_dtype


class Settings:
    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._by_name: dict[str, Setting] = {}
        self.constructed: dict[str, str] = {}  # Each hyperparameter as it was first given.

    def __getitem__(self, name: str) -> Setting:
        return self._by_name[name]

    def __contains__(self, name: str) -> bool:
        return name in self._by_name

    def items(self) -> ItemsView[str, Setting]:
        return self._by_name.items()

    @property
    def needing_horizon(self) -> list[str]:
        return [name for name, setting in self.items() if setting.needs_horizon]

    def assign(self, declared: Hyperparameter, source: Any) -> None:
        name, optimizer = declared.name, self._optimizer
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
        if optimizer.built or (old and declared.fixed_form):
            raise TypeError(
                f"`{name}` cannot change from {describe(old and old.source)} to "
                f"{describe(source)} on this optimizer: only its numbers can. Construct a new one."
            )
        if old and self._by_name.pop(name).variable is not None:
            keras_hooks.untrack(optimizer, old.variable)
        if source is not None:
            self._by_name[name] = Setting(source, self._make_variable(name, source))

    def _make_variable(self, name: str, source: Any) -> Variable | None:
        if is_foreign(source) or numbers_in(source).size == 0:
            return None
        return self._optimizer.new_variable(name, numbers_in(source), working_dtype())

    def _change_numbers(self, name: str, setting: Setting, source: Any) -> None:
        before, setting.source = setting.source, source
        optimizer = self._optimizer
        if optimizer.built and (missing := optimizer.slots().keys() - optimizer.state.slot_names):
            setting.source = before
            raise ValueError(
                f"{name}={source} needs the slot {missing.pop()!r}, which this optimizer left out "
                f"because it was built with {name}={before}. Construct it with a non-zero value."
            )
        if setting.variable is not None:
            setting.variable.assign(numbers_in(source))

    def foreign_values(self) -> dict[str, Tensor]:
        """Keras schedules and functions are user code: they run outside the compiled update."""
        calls = self._optimizer.clock.calls
        return {name: s.call_foreign(calls) for name, s in self.items() if is_foreign(s.source)}

    def evaluate(self, read: Callable[[Variable], Tensor], *names: str) -> dict[str, Any]:
        """The values for the next step of those `names` (or all) that are not foreign."""
        position = self._optimizer.clock.position(read)
        return {
            name: s.evaluate(None if s.variable is None else read(s.variable), *position)
            for name, s in self.items()
            if not is_foreign(s.source) and (name in names or not names)
        }

    def value(self, name: str) -> Any:
        """What the optimizer's attribute gives: floats, or tensors inside a compiled function."""
        if name not in self:
            return None
        setting, optimizer = self[name], self._optimizer
        if is_foreign(setting.source):
            value = setting.call_foreign(optimizer.clock.calls)
        elif isinstance(setting.source, float):
            value = setting.variable
        else:
            value = self.evaluate(ops.convert_to_tensor, name)[name]
        if name == "learning_rate":  # As in Keras, where `learning_rate.assign` is in common use.
            return value

        def plain(part: Tensor) -> Any:
            tensor = ops.convert_to_tensor(part)
            concrete = optimizer.backend.is_concrete(tensor)
            return float(str(ops.convert_to_numpy(tensor))) if concrete else tensor

        return keras.tree.map_structure(plain, value)

    def preview(self, total_steps: int) -> dict[str, np.ndarray]:
        def over_run(setting: Setting, part: Any) -> np.ndarray:
            if is_foreign(part):
                steps = range(total_steps)
                return np.array([ops.convert_to_numpy(setting.call_foreign(t)) for t in steps])
            if callable(part):
                return part.values(total_steps)
            return np.full(total_steps, part, working_dtype())

        curves = {}
        for name, setting in self.items():
            source = setting.current_source()
            columns = [over_run(setting, part) for part in parts_of(source)]
            curves[name] = np.stack(columns, axis=1) if isinstance(source, tuple) else columns[0]
        return curves
