"""torch: eager, as in Keras itself, unless `jit_compile=True` asks for `torch.compile`."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import keras
import numpy as np
import optree  # On torch, keras.tree goes through Python, and takes longer than a small update.
import torch
from keras import ops

from keras_demon.backends.base import (
    Backend,
    Device,
    Equations,
    F,
    Job,
    Program,
    Replicas,
    Runner,
    Scalars,
    Site,
    T,
    Target,
)
from keras_demon.backends.torch_lists import ListTape, copy_all
from keras_demon.backends.torch_scalars import HostCopies, as_tensor
from keras_demon.backends.torch_tape import Tape
from keras_demon.hooks import keras_hooks, torch_hooks
from keras_demon.tensors import Shape, Tensor, Variable

_CHUNK = 2**18  # Values at a time on a CPU, so that intermediate results stay in the cache.


class _TorchDevice(Device):
    def __init__(self, target: Target, copies: HostCopies) -> None:
        self._jit_compile, self._site, self._copies = target.jit_compile, target.home, copies
        self._tapes: dict[Equations, ListTape] = {}
        self._models: dict[int, list[Tensor]] = {}
        self._converted: tuple[Any, Site, Any] = None, None, None
        # Going through a Keras variable costs more than updating a small one.
        self.in_place = False
        self.replays = False

    def read(self, variable: Variable) -> Tensor:
        return keras_hooks.stored_value(variable) if self.in_place else variable.value

    def write(self, variable: Variable, value: Tensor) -> None:
        self.write_all([(variable, value)])

    def write_all(self, pairs: Sequence[tuple[Variable, Tensor]]) -> None:
        if self.in_place:
            copy_all([self.read(v) for v, _ in pairs], [value for _, value in pairs])
        else:
            for variable, value in pairs:
                variable.assign(value)

    def rewrite(self, equations: Equations, values: Scalars, jobs: Sequence[Job]) -> list[Tensor]:
        def without_views(*arguments: Any) -> list[Tensor]:
            # A view of an old value would change while it is copied.
            old, new = set(map(id, arguments)), equations(*arguments)
            return [x.clone() if id(torch_hooks.viewed(x)) in old else x for x in new]

        return super().rewrite(without_views, values, jobs)

    def rewrite_elements(
        self, equations: Equations, values: Scalars, jobs: Sequence[Job]
    ) -> list[Tensor]:
        if not self.replays:
            return self.rewrite(equations, values, jobs)
        rows = [
            [gradient, *(() if loose is None else (loose,)), *map(self.read, variables)]
            for gradient, variables, loose in jobs
        ]
        if equations not in self._tapes:
            self._tapes[equations] = _record(equations, values, rows[0])
        if self._tapes[equations].is_faithful:
            self._tapes[equations].replay(list(_batches(rows)), optree.tree_leaves(values))
        else:
            values = self.tensors(values)
            for gradient, *states in _chunks(rows):
                copy_all(states, equations(values, gradient, *states))
        return [job.loose for job in jobs if job.loose is not None]

    def peek(self, variable: Variable) -> Any:
        return self._copies.get(self.read(variable)) if self.replays else self.read(variable)

    def poke(self, variable: Variable, value: Any) -> None:
        if isinstance(value, np.generic):
            self._copies.set(self.read(variable), value)
        else:
            self.write(variable, value)

    def formula(self, function: F) -> F:
        tapes: dict[tuple[Any, ...], tuple[Tape, Any]] = {}

        def record(inputs: list[Any], given: Any) -> tuple[Tape, Any]:
            returned = None

            def flat_function(*leaves: Tensor) -> list[Any]:
                nonlocal returned
                results, returned = optree.tree_flatten(function(*given.unflatten(leaves)))
                return results

            return Tape(flat_function, inputs, torch.device(self._site)), returned

        def call(*arguments: Any) -> Any:
            if not self.replays:
                return function(*arguments)
            inputs, given = optree.tree_flatten(arguments)
            key = given, self._site
            tape, returned = tapes.get(key) or tapes.setdefault(key, record(inputs, given))
            if tape.is_faithful:
                return returned.unflatten(tape.replay(inputs))
            return function(*given.unflatten(as_tensor(x, tape.device) for x in inputs))

        return cast(F, call)

    def tensors(self, scalars: T) -> T:
        if not self.replays:
            return scalars
        site = self._site
        # All matrices of a step bring the same scalars.
        if self._converted[0] is not scalars or self._converted[1] != site:
            tensors = optree.tree_map(
                lambda x: x if isinstance(x, np.integer) else as_tensor(x, site), scalars
            )
            self._converted = scalars, site, tensors
        return self._converted[2]

    def equals(self, vector: Any) -> list[int]:
        if not isinstance(vector, np.ndarray):
            return super().equals(vector)
        first: dict[float, int] = {}
        return [first.setdefault(value, place) for place, value in enumerate(vector.tolist())]

    def scope(self, site: Site) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if site == self._site else self._visit(site)

    @contextlib.contextmanager
    def _visit(self, site: Site) -> Iterator[None]:
        before, self._site = self._site, site
        try:
            with keras.device(site):
                yield
        finally:
            self._site = before

    def bring(self, tensors: T, site: Site) -> T:
        return optree.tree_map(lambda x: x.to(site) if torch.is_tensor(x) else x, tensors)

    def compile(self, function: F) -> F:
        return torch.compile(function) if self._jit_compile is True else function

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        wanted = getattr(torch, dtype)
        return tensor if tensor.dtype is wanted else tensor.to(wanted)

    def stack(self, tensors: Sequence[Tensor]) -> Tensor:
        return torch.stack(tensors)

    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        if self.replays:
            return torch_hooks.flatten(tensors)
        return torch.cat([tensor.reshape(-1) for tensor in tensors])

    def split(self, flat: Tensor, shapes: Sequence[Shape]) -> list[Tensor]:
        if not self.replays:
            parts = flat.split([math.prod(shape) for shape in shapes])
            return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
        if id(shapes) not in self._models:
            self._models[id(shapes)] = [torch.empty(shape, device="meta") for shape in shapes]
        return torch_hooks.unflatten(flat, self._models[id(shapes)])


def _record(equations: Equations, values: Scalars, like: list[Tensor]) -> ListTape:
    scalars, layout = optree.tree_flatten(values)

    def flat_equations(*inputs: Tensor) -> list[Tensor]:
        return equations(layout.unflatten(inputs[len(like) :]), *inputs[: len(like)])

    arrays = [tensor.new_ones(2) for tensor in like]
    return ListTape(Tape(flat_equations, arrays + scalars, like[0].device))


def _chunks(rows: list[list[Tensor]]) -> Iterator[Sequence[Tensor]]:
    for row in rows:
        if row[0].numel() > _CHUNK and row[0].is_cpu and all(x.is_contiguous() for x in row[1:]):
            yield from zip(*(tensor.reshape(-1).split(_CHUNK) for tensor in row), strict=True)
        else:
            yield row


def _batches(rows: list[list[Tensor]]) -> Iterator[list[list[Tensor]]]:
    """The rows in groups, each turned into columns."""
    group: list[Sequence[Tensor]] = []
    size = 0
    for row in _chunks(rows):
        if group and size + row[0].numel() > _CHUNK and row[0].is_cpu:
            yield list(map(list, zip(*group, strict=True)))
            group, size = [], 0
        group.append(row)
        size += row[0].numel()
    yield list(map(list, zip(*group, strict=True)))


class TorchBackend(Backend):
    def __init__(self) -> None:
        self._copies = HostCopies()

    def compile_pure(self, function: F) -> F:
        return torch.no_grad()(function)

    def runner(self, make_program: Callable[[Replicas], Program], target: Target) -> Runner:
        device = _TorchDevice(target, self._copies)
        program = make_program(Replicas([device]))
        sharded = any(map(keras_hooks.layout, target.weights))
        if not keras_hooks.in_stateless_scope():
            keras_hooks.check_stored_value(target.variables[0])

        def run(gradients: list[Tensor], given: Scalars) -> None:
            device.in_place = not (sharded or keras_hooks.in_stateless_scope())
            compiling = torch.compiler.is_compiling()
            device.replays = device.in_place and target.jit_compile == "auto" and not compiling
            # Keras's operations move their inputs to the current device.
            with contextlib.nullcontext() if compiling else keras.device(target.home):
                program([gradients], given)

        return run

    def call_untouched(self, function: Callable[[], T]) -> T:
        with torch.no_grad():
            return function()

    def as_gradient(self, gradient: Any, shape: Shape) -> Tensor | None:
        if not isinstance(gradient, torch.Tensor):
            gradient = ops.convert_to_tensor(gradient)
        if gradient.shape != shape:
            return None
        return gradient if gradient.layout is torch.strided else gradient.to_dense()

    def numbers_in(self, gradient: Any) -> Tensor:
        return gradient.coalesce().values() if getattr(gradient, "is_sparse", False) else gradient

    def site_of(self, variable: Variable) -> Site:
        return str(variable.value.device)

    def variable_scope(self, beside: Variable = None) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if beside is None else keras.device(self.site_of(beside))
