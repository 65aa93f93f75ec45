"""What an update needs from a backend, with the plain eager answer to each."""

import contextlib
import math
from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias

from keras import ops

from keras_demon.tensors import Tensor, Variable

Shape: TypeAlias = tuple[int, ...]
# Takes a list of gradients for each device, and the values of Keras's own schedules.
Program: TypeAlias = Callable[[list[list[Tensor]], dict[str, Tensor]], None]
Runner: TypeAlias = Callable[[list[Tensor], dict[str, Tensor]], None]
# From the hyperparameters, a gradient and some variables' values to their new values.
Rule: TypeAlias = Callable[..., list[Tensor]]
Job: TypeAlias = tuple[Tensor, list[Variable]]  # A gradient, and the variables that it moves.


class Slices(NamedTuple):
    """A sparse gradient: `values[i]` belongs to row `indices[i]`, and a row may come twice."""

    indices: Tensor
    values: Tensor


class Device:
    """One copy of the weights and of the optimizer's variables."""

    uses_xla = False

    def own(self, variable: Variable) -> Variable:
        """This device's copy, in a form that a compiled function takes as an argument."""
        return variable

    def read(self, variable: Variable) -> Tensor:
        return variable.value

    def write(self, variable: Variable, value: Tensor) -> None:
        variable.assign(value)

    def write_all(self, pairs: Sequence[tuple[Variable, Tensor]]) -> None:
        for variable, value in pairs:
            self.write(variable, value)

    def rewrite(self, rule: Rule, h: Any, jobs: Sequence[Job]) -> None:
        """Apply `rule`, which works element by element, for each job."""
        for gradient, variables in jobs:
            values = rule(h, gradient, *map(self.read, variables))
            self.write_all(list(zip(variables, values, strict=True)))

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, which may read and write variables, as one program."""
        return function

    def formula(self, function: Callable[[], Any], variables: list[Variable]) -> Callable[[], Any]:
        """`function`, which only reads `variables`, in the form that is quickest to call."""
        return function

    def choose(
        self, condition: Tensor, then: Callable[[], None], other: Callable[[], None]
    ) -> None:
        (then if condition else other)()

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        """`tensor`, which may be sparse, in another precision."""
        return ops.cast(tensor, dtype)

    def dense(self, gradient: Tensor, shape: Shape) -> Tensor:
        """Adds up the slices of a sparse gradient."""
        return gradient

    def slices(self, gradient: Tensor) -> Slices | None:
        """The gradient's slices, if it is sparse and this device gains by leaving it so."""
        return None

    def pad(self, slices: Slices) -> Slices:
        """The same gradient in one of a few lengths, since each length costs a compilation."""
        return slices

    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        return ops.concatenate([ops.reshape(tensor, (-1,)) for tensor in tensors])

    def split(self, flat: Tensor, shapes: Sequence[Shape]) -> list[Tensor]:
        ends = accumulate(map(math.prod, shapes))
        return [
            ops.reshape(flat[end - math.prod(shape) : end], shape)
            for shape, end in zip(shapes, ends, strict=True)
        ]


class Replicas:
    """The devices that one call updates, and the way that they agree on a gradient."""

    count = 1  # Over all workers, so it may exceed the number of devices.

    def __init__(self, devices: Sequence[Device]) -> None:
        self.devices = list(devices)

    def sum(self, gradients: list[list[Tensor]]) -> list[list[Tensor]]:
        """From each device's gradients to each device's copy of their sum over all replicas."""
        return gradients

    def when(self, condition: Tensor, action: Callable[[], None]) -> None:
        self.devices[0].choose(condition, action, lambda: None)


class Backend:
    """One optimizer's link to the backend. It keeps the programs made for that optimizer."""

    def __init__(self) -> None:
        self._runners: dict[Hashable, Runner] = {}

    def run(
        self,
        optimizer: Any,
        key: Hashable,
        make_program: Callable[[Replicas], Program],
        gradients: list[Tensor],
        scheduled: dict[str, Tensor],
    ) -> None:
        """Run the program that `key` stands for, making it the first time."""
        if key not in self._runners:
            self._runners[key] = self._make_runner(optimizer, make_program)
        self._runners[key](gradients, scheduled)

    def _make_runner(self, optimizer: Any, make_program: Callable[[Replicas], Program]) -> Runner:
        program = make_program(Replicas([Device()]))
        return lambda gradients, scheduled: program([gradients], scheduled)

    def call_untouched(self, function: Callable[[], None]) -> None:
        """Call `function` with no rewriting of its source and no recording of gradients."""
        function()

    def as_gradient(self, gradient: Any, shape: Shape) -> Tensor | None:
        """`gradient` as a tensor, or None if it cannot have this shape."""
        tensor = ops.convert_to_tensor(gradient)
        return tensor if tuple(tensor.shape) == shape else None

    def constrain(self, weights: list[Variable]) -> None:
        for weight in weights:
            weight.assign(weight.constraint(weight))

    def is_concrete(self, value: Tensor) -> bool:
        """Whether `value` holds numbers, and does not just stand for them in a trace."""
        return True

    def variable_scope(self, beside: Variable = None) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def check_placement(self, weights: list[Variable]) -> None:
        """Refuse weights that live on other devices than the optimizer."""

    def offer_to_checkpoints(self, optimizer: Any, part: str) -> None:
        """Let the backend's own checkpoints see a `part` of the saved state."""

    def checkpoint_parts(self) -> dict[str, Any]:
        return {}

    def on_any_replica(self, flag: Tensor) -> Tensor:
        return flag
