"""What an update needs from a backend, with the plain eager answer to each."""

import contextlib
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias, TypeVar

from keras import ops

from keras_demon.hooks.keras_hooks import KerasOptimizer
from keras_demon.tensors import Shape, Tensor, Variable

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

Site: TypeAlias = Hashable  # Where in one replica a variable is kept: a card, or the host.
Scalars: TypeAlias = dict[str, Any]  # By name. They may be the host's copies: see `Device.peek`.
# Takes a list of gradients for each device, and the values that the caller worked out.
Program: TypeAlias = Callable[[list[list[Tensor]], Scalars], None]
Runner: TypeAlias = Callable[[list[Tensor], Scalars], None]
# From this step's values, a gradient and some variables' values to their new values.
Equations: TypeAlias = Callable[..., list[Tensor]]


class Job(NamedTuple):
    """A gradient and the variables that it moves, after a `loose` tensor if there is one."""

    gradient: Tensor
    variables: list[Variable]
    loose: Tensor | None = None


class Slices(NamedTuple):
    """A sparse gradient: `values[i]` belongs to row `indices[i]`, and a row may come twice."""

    indices: Tensor
    values: Tensor


class Device:
    """One replica's copy of the weights and of the optimizer's variables."""

    uses_xla = False

    @property
    def is_cpu(self) -> bool:
        return True

    # Variables.

    def own(self, variable: Variable) -> Variable:
        """This device's copy, in a form that a compiled function takes as an argument."""
        return variable

    def read(self, variable: Variable) -> Tensor:
        return ops.convert_to_tensor(variable)

    def write(self, variable: Variable, value: Tensor) -> None:
        variable.assign(value)

    def write_all(self, pairs: Sequence[tuple[Variable, Tensor]]) -> None:
        for variable, value in pairs:
            self.write(variable, value)

    def rewrite(self, equations: Equations, values: Scalars, jobs: Sequence[Job]) -> list[Tensor]:
        """Carry out each job, and return the new values of the loose tensors."""
        values, results = self.tensors(values), []
        for gradient, variables, loose in jobs:
            first = [] if loose is None else [loose]
            new = equations(values, gradient, *first, *map(self.read, variables))
            results += new[: len(first)]
            self.write_all(list(zip(variables, new[len(first) :], strict=True)))
        return results

    def rewrite_elements(
        self, equations: Equations, values: Scalars, jobs: Sequence[Job]
    ) -> list[Tensor]:
        """As `rewrite`, for equations that work element by element."""
        return self.rewrite(equations, values, jobs)

    def rewrite_stacked(
        self, equations: Equations, values: Scalars, jobs: Sequence[Job]
    ) -> list[Tensor]:
        """As `rewrite`, for jobs of one shape and equations that take them all at once."""
        rows = [[job.gradient, *map(self.read, job.variables)] for job in jobs]
        new = equations(self.tensors(values), *map(self.stack, zip(*rows, strict=True)))
        for place, stacked in enumerate(new):
            variables = (job.variables[place] for job in jobs)
            self.write_all(list(zip(variables, self.unstack(stacked), strict=True)))
        return []

    # Scalars.

    def peek(self, variable: Variable) -> Any:
        """A small variable's value, which an eager backend may give from a copy on the host."""
        return self.read(variable)

    def poke(self, variable: Variable, value: Any) -> None:
        """Write a scalar that a `formula` gave."""
        self.write(variable, value)

    def formula(self, function: F) -> F:
        """`function`, from scalars to scalars, in a form that takes what `peek` gives."""
        return function

    def tensors(self, scalars: T) -> T:
        """With the host's numbers, other than counts, as tensors."""
        return scalars

    def equals(self, vector: Any) -> list[int]:
        """For each element of a peeked vector, the first that is known to be equal to it."""
        return list(range(vector.shape[0]))

    # Programs.

    def scope(self, site: Site) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def bring(self, tensors: T, site: Site) -> T:
        """Any structure of tensors, where operations at `site` can use them."""
        return tensors

    def compile(self, function: F) -> F:
        """`function`, which may read and write the variables of one site, as one program."""
        return function

    def choose(self, condition: Tensor, then: Callable[[], T], other: Callable[[], T]) -> T:
        return then() if condition else other()

    # Tensors.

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

    def stack(self, tensors: Sequence[Tensor]) -> Tensor:
        return ops.stack(list(tensors))

    def unstack(self, stacked: Tensor) -> Sequence[Tensor]:
        return ops.unstack(stacked)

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

    @property
    def sums_slices(self) -> bool:
        """Whether `sum` takes sparse gradients."""
        return True

    def sum(self, gradients: list[list[Tensor]]) -> list[list[Tensor]]:
        """From each device's gradients to each device's copy of their sum over all replicas."""
        return gradients


class Target(NamedTuple):
    """What a program may change, and whether it is to be compiled."""

    weights: list[Variable]
    variables: list[Variable]
    sites: set[Site]  # Of the weights.
    home: Site  # Of the clock and the hyperparameters.
    jit_compile: bool | str
    decomposes: bool  # See `Rule`.


class Backend:
    """One optimizer's link to the backend."""

    branches_on_host = True  # It runs operation by operation, so Python can act on a value.

    def runner(self, make_program: Callable[[Replicas], Program], target: Target) -> Runner:
        program = make_program(Replicas([Device()]))
        return lambda gradients, given: program([gradients], given)

    def compile_pure(self, function: F) -> F:
        """For a function of tensors that changes nothing, and whose gradient nobody needs."""
        return function

    def call_untouched(self, function: Callable[[], T]) -> T:
        """Call `function` with no rewriting of its source and no recording of gradients."""
        return function()

    def as_gradient(self, gradient: Any, shape: Shape) -> Tensor | None:
        """`gradient` as a tensor, or None if it cannot have this shape."""
        tensor = ops.convert_to_tensor(gradient)
        return tensor if tuple(tensor.shape) == shape else None

    def constrain(self, weights: list[Variable], moved: Tensor | None) -> None:
        for weight in weights:
            new, old = map(ops.convert_to_tensor, (weight.constraint(weight), weight))
            weight.assign(select(moved, new, old))

    def is_concrete(self, value: Tensor) -> bool:
        """Whether `value` holds numbers, and does not just stand for them in a trace."""
        return True

    def site_of(self, variable: Variable) -> Site:
        return None

    def variable_scope(self, beside: Variable = None) -> contextlib.AbstractContextManager[Any]:
        """For making and setting variables, outside any trace, at the site of `beside`."""
        return contextlib.nullcontext()

    def check_placement(self, weights: list[Variable]) -> None:
        """Refuse weights that are distributed in another way than the optimizer."""

    def offer_to_checkpoints(
        self,
        owner: KerasOptimizer,
        name: str,
        read: Callable[[], dict[str, Any]],
        write: Callable[[Mapping[str, Any]], None],
    ) -> bool:
        """Let the backend's own checkpoints see a part of the saved state.

        Returns whether a restore was waiting for that part, and has now delivered it.
        """
        return False

    def numbers_in(self, gradient: Any) -> Tensor:
        """Of a sparse gradient, only those that it stores."""
        return gradient

    def on_any_replica(self, flag: Tensor) -> Tensor:
        return flag


def select(go: Tensor | None, new: Tensor, old: Tensor) -> Tensor:
    """`new`, unless `go` is false. A branch would make the host wait for the device."""
    return new if go is None else ops.where(go, new, old)


def both(go: Tensor | None, flag: Tensor) -> Tensor:
    return flag if go is None else ops.logical_and(go, flag)
