"""What a model changes by merely running: its random streams and its carried state."""

import weakref
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from model_zoo import backend

# Variables of this name hold state from one batch to the next.
CARRIED = "carried_state"

_compiled: weakref.WeakKeyDictionary[keras.Model, dict[Any, Any]] = weakref.WeakKeyDictionary()


def carried(model: keras.Model) -> list[keras.Variable]:
    return [variable for variable in model.variables if variable.name == CARRIED]


def clear_carried(model: keras.Model) -> None:
    for variable in carried(model):
        variable.assign(ops.zeros(variable.shape, variable.dtype))


class ClearCarried(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        clear_carried(self.model)


class Rehearsal:
    """Runs `function(model, *arrays)`, compiled once per model, on a private copy of its state.

    The copy starts with no carried state and with random streams set from `seed`, and advances
    from call to call. The model's own variables are never written.
    """

    def __init__(self, model: keras.Model, function: Callable[..., Any], seed: int = 0) -> None:
        programs = _compiled.setdefault(model, {})
        if function not in programs:
            programs[function] = _compile(weakref.ref(model), function)
        self._program = programs[function]
        fixed, streams, states = _partition(model)
        self._fixed = [ops.convert_to_tensor(variable.value) for variable in fixed]
        seeds = np.random.default_rng(seed).integers(2**31, size=len(streams))
        self._moving = [
            ops.convert_to_tensor(np.array([start, 0]), stream.dtype)
            for start, stream in zip(seeds, streams, strict=True)
        ] + [ops.zeros(state.shape, state.dtype) for state in states]

    def __call__(self, *arrays: Any) -> Any:
        return keras.tree.map_structure(ops.convert_to_numpy, self.start(*arrays))

    def start(self, *arrays: Any) -> Any:
        """The result as tensors, which the device may still be computing."""
        tensors = keras.tree.map_structure(ops.convert_to_tensor, arrays)
        result, self._moving = self._program(self._fixed, self._moving, tensors)
        return result


def _partition(model: keras.Model) -> tuple[list[keras.Variable], ...]:
    """The weights, the random streams and the carried state."""
    fixed = [variable for variable in model.weights if variable.name != CARRIED]
    streams = [variable for variable in model.variables if variable.name == "seed_generator_state"]
    return fixed, streams, carried(model)


def _compile(model: Callable[[], keras.Model], function: Callable[..., Any]) -> Callable[..., Any]:
    def pure(fixed_values: list[Any], moving_values: list[Any], tensors: Any) -> Any:
        fixed, streams, states = _partition(model())
        values = zip(fixed + streams + states, [*fixed_values, *moving_values], strict=True)
        with keras.StatelessScope(list(values)) as scope:
            result = function(model(), *tensors)
        return result, [scope.get_current_value(variable) for variable in streams + states]

    return backend.for_inference(pure)
