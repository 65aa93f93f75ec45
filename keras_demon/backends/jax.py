"""JAX: the whole update is one pure function of the variables' values."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
from keras import ops

from keras_demon.backends.base import (
    Backend,
    Device,
    F,
    Program,
    Replicas,
    Runner,
    Scalars,
    Site,
    T,
    Target,
)
from keras_demon.tensors import Shape, Tensor, Variable


class _Values(Device):
    """Stands in for the variables while the update is traced."""

    def __init__(self, variables: list[Variable], xla: bool) -> None:
        self.uses_xla = xla
        self._position = {id(variable): i for i, variable in enumerate(variables)}
        self.values: list[Tensor] = []

    @property
    def is_cpu(self) -> bool:
        return jax.default_backend() == "cpu"

    def read(self, variable: Variable) -> Tensor:
        return self.values[self._position[id(variable)]]

    def write(self, variable: Variable, value: Tensor) -> None:
        self.values[self._position[id(variable)]] = ops.cast(value, variable.dtype)

    def bring(self, tensors: T, site: Site) -> T:
        return tensors if self.uses_xla else jax.device_put(tensors, site or _first_device())

    def choose(self, condition: Tensor, then: Callable[[], T], other: Callable[[], T]) -> T:
        if not isinstance(condition, jax.core.Tracer):
            return super().choose(condition, then, other)
        before, shaped = self.values, None

        def branch(action: Callable[[], T]) -> tuple[T, list[Tensor]]:
            nonlocal shaped
            self.values = list(before)
            shaped = action()
            # Else one branch's column-major result, as LAPACK's, has the other transpose it twice.
            return jax.tree.map(jax.numpy.ravel, shaped), self.values

        branches = (functools.partial(branch, action) for action in (then, other))
        flat, self.values = jax.lax.cond(condition, *branches)
        return jax.tree.map(lambda x, like: x.reshape(like.shape), flat, shaped)


def _first_device() -> Any:
    return jax.local_devices()[0]


class JaxBackend(Backend):
    branches_on_host = False

    def compile_pure(self, function: F) -> F:
        return jax.jit(function)

    def runner(self, make_program: Callable[[Replicas], Program], target: Target) -> Runner:
        variables = target.weights + target.variables
        # One program cannot take arrays that are committed to different devices.
        device = _Values(variables, bool(target.jit_compile) and len(target.sites) == 1)
        program = make_program(Replicas([device]))

        def changes(
            values: list[Tensor], gradients: list[Tensor], given: Scalars
        ) -> dict[int, Tensor]:
            device.values = list(values)
            program([gradients], given)
            results, device.values = device.values, []
            return {i: new for i, new in enumerate(results) if new is not values[i]}

        # Nothing is donated: the caller may still hold the old arrays.
        compiled = jax.jit(changes) if device.uses_xla else changes

        def run(gradients: list[Tensor], given: Scalars) -> None:
            values = [variable.value for variable in variables]
            for i, value in compiled(values, gradients, given).items():
                variables[i].assign(value)

        return run

    def as_gradient(self, gradient: Any, shape: Shape) -> Tensor | None:
        if not isinstance(gradient, jax.Array):
            gradient = ops.convert_to_tensor(gradient, sparse=False)
        return gradient if gradient.shape == shape else None

    def is_concrete(self, value: Tensor) -> bool:
        return not isinstance(value, jax.core.Tracer)

    def site_of(self, variable: Variable) -> Site:
        value = variable.value
        if not (self.is_concrete(value) and value.committed):
            return None
        first, *others = value.devices()
        return None if others or first == _first_device() else first

    def variable_scope(self, beside: Variable = None) -> contextlib.AbstractContextManager[Any]:
        site = None if beside is None else self.site_of(beside)
        return jax.default_device(site) if site else contextlib.nullcontext()
