"""JAX: the whole update is one pure function of the variables' values."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from keras import ops

from keras_demon.backends.base import Backend, Device, Program, Replicas, Runner, Shape
from keras_demon.hooks import keras_hooks
from keras_demon.tensors import Tensor, Variable


class _Values(Device):
    """Stands in for the variables while the update is traced."""

    def __init__(self, variables: list[Variable], xla: bool) -> None:
        self.uses_xla = xla
        self._position = {id(variable): i for i, variable in enumerate(variables)}
        self.values: list[Tensor] = []

    def read(self, variable: Variable) -> Tensor:
        return self.values[self._position[id(variable)]]

    def write(self, variable: Variable, value: Tensor) -> None:
        self.values[self._position[id(variable)]] = ops.cast(value, variable.dtype)

    def choose(
        self, condition: Tensor, then: Callable[[], None], other: Callable[[], None]
    ) -> None:
        def branch(action: Callable[[], None], values: list[Tensor]) -> list[Tensor]:
            self.values = list(values)
            action()
            return self.values

        branches = (functools.partial(branch, action) for action in (then, other))
        self.values = jax.lax.cond(condition, *branches, self.values)


class JaxBackend(Backend):
    def _make_runner(self, optimizer: Any, make_program: Callable[[Replicas], Program]) -> Runner:
        variables = keras_hooks.built_weights(optimizer) + optimizer.variables
        device = _Values(variables, bool(optimizer.jit_compile))
        program = make_program(Replicas([device]))

        def changes(
            values: list[Tensor], gradients: list[Tensor], scheduled: dict[str, Tensor]
        ) -> dict[int, Tensor]:
            device.values = list(values)
            program([gradients], scheduled)
            results, device.values = device.values, []
            return {i: new for i, new in enumerate(results) if new is not values[i]}

        # Nothing is donated: the caller may still hold the old arrays.
        compiled = jax.jit(changes) if optimizer.jit_compile else changes

        def run(gradients: list[Tensor], scheduled: dict[str, Tensor]) -> None:
            values = [variable.value for variable in variables]
            for i, value in compiled(values, gradients, scheduled).items():
                variables[i].assign(value)

        return run

    def as_gradient(self, gradient: Any, shape: Shape) -> Tensor | None:
        if not isinstance(gradient, jax.Array):
            gradient = ops.convert_to_tensor(gradient, sparse=False)
        return gradient if gradient.shape == shape else None

    def is_concrete(self, value: Tensor) -> bool:
        return not isinstance(value, jax.core.Tracer)
