"""Makes an optimizer's variables."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_demon.backends.base import Backend
from keras_demon.hooks import keras_hooks
from keras_demon.hooks.keras_hooks import KerasOptimizer
from keras_demon.tensors import Shape, Tensor, Variable


class Variables:
    def __init__(self, owner: KerasOptimizer, backend: Backend) -> None:
        self._owner, self.backend = owner, backend

    @property
    def are_final(self) -> bool:
        """Whether a compiled step may exist, which would not see one more."""
        return self._owner.built

    def add(
        self,
        name: str,
        value: Any,
        dtype: str,
        shape: Shape | None = None,
        beside: Variable = None,
        per_replica: bool = False,
    ) -> Variable:
        """A variable that holds `value`, placed like `beside`, and sharded like it if it can be.

        Each replica has its own value of a `per_replica` variable, and a save holds their sum.
        """
        shape = np.shape(value) if shape is None else shape
        layout = None if beside is None else keras_hooks.layout(beside)
        if layout is not None and tuple(beside.shape) != shape:  # Else its name might get it one.
            layout = keras.distribution.TensorLayout([None] * len(shape), layout.device_mesh)

        def initial(shape: Shape, dtype: str) -> Tensor:
            return ops.convert_to_tensor(np.full(shape, value, dtype), dtype)

        owner = self._owner
        with self.backend.variable_scope(beside), keras.name_scope(owner.name, caller=owner):
            variable = keras.Variable(
                initial if np.any(value) else "zeros",
                shape,
                dtype,
                trainable=False,
                autocast=False,
                aggregation="sum" if per_replica else "only_first_replica",
                synchronization="on_read" if per_replica else "auto",
                name=name,
                layout=layout,
            )
        keras_hooks.track(owner, variable)
        return variable

    def remove(self, variable: Variable) -> None:
        keras_hooks.untrack(self._owner, variable)
