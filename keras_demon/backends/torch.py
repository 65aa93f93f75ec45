"""torch: eager, as in Keras itself, unless `jit_compile=True` asks for `torch.compile`."""

import math
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import optree  # On torch, keras.tree goes through Python, and takes longer than a small update.
import torch
from keras import ops

from keras_demon.backends.base import Backend, Device, Job, Program, Replicas, Rule, Runner, Shape
from keras_demon.backends.torch_tape import ListTape, Tape, copy_all
from keras_demon.hooks import keras_hooks
from keras_demon.tensors import Tensor, Variable

_CHUNK = 2**18  # Values at a time on a CPU, so that intermediate results stay in the cache.


class _TorchDevice(Device):
    def __init__(self, jit_compile: bool | str) -> None:
        self._jit_compile = jit_compile
        self._tapes: dict[Rule, ListTape] = {}
        self._models: dict[int, list[Tensor]] = {}
        # Going through a Keras variable costs more than updating a small one.
        self.in_place = False

    @property
    def _replays(self) -> bool:
        return self.in_place and self._jit_compile == "auto" and not torch.compiler.is_compiling()

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return torch.compile(function) if self._jit_compile is True else function

    def formula(self, function: Callable[[], Any], variables: list[Variable]) -> Callable[[], Any]:
        tape: Tape | None = None
        layout: Any = None

        def record(*_: Tensor) -> list[Any]:
            nonlocal layout
            values, layout = optree.tree_flatten(function())
            return values

        def call() -> Any:
            nonlocal tape
            if self._replays:
                inputs = list(map(self.read, variables))
                tape = tape or Tape(record, inputs)
                if tape.is_faithful:
                    return layout.unflatten(tape.replay(inputs))
            return function()

        return call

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

    def rewrite(self, rule: Rule, h: Any, jobs: Sequence[Job]) -> None:
        if not (self._replays and jobs):
            return super().rewrite(rule, h, jobs)
        rows = [[gradient, *map(self.read, variables)] for gradient, variables in jobs]
        scalars = optree.tree_leaves(vars(h))
        if rule not in self._tapes:
            self._tapes[rule] = _record(rule, h, rows[0])
        if self._tapes[rule].is_faithful:
            return self._tapes[rule].replay(list(_batches(rows)), scalars)
        for gradient, *states in _chunks(rows):
            copy_all(states, rule(h, gradient, *states))

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        wanted = getattr(torch, dtype)
        return tensor if tensor.dtype is wanted else tensor.to(wanted)

    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        if self._replays:
            return torch._utils._flatten_dense_tensors(tensors)
        return torch.cat([tensor.reshape(-1) for tensor in tensors])

    def split(self, flat: Tensor, shapes: Sequence[Shape]) -> list[Tensor]:
        if not self._replays:
            parts = flat.split([math.prod(shape) for shape in shapes])
            return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
        if id(shapes) not in self._models:
            self._models[id(shapes)] = [torch.empty(shape, device="meta") for shape in shapes]
        return torch._utils._unflatten_dense_tensors(flat, self._models[id(shapes)])


def _record(rule: Rule, h: Any, like: list[Tensor]) -> ListTape:
    given, layout = optree.tree_flatten(vars(h))

    def flat_rule(*inputs: Tensor) -> list[Tensor]:
        return rule(SimpleNamespace(**layout.unflatten(inputs[len(like) :])), *inputs[: len(like)])

    scalars = [x.clone() if torch.is_tensor(x) else x for x in given]
    return ListTape(Tape(flat_rule, [*(x.new_ones(2) for x in like), *scalars]))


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
    def _make_runner(self, optimizer: Any, make_program: Callable[[Replicas], Program]) -> Runner:
        device = _TorchDevice(optimizer.jit_compile)
        program = make_program(Replicas([device]))
        sharded = any(map(keras_hooks.layout, optimizer.state.weights))
        if not keras_hooks.in_stateless_scope():
            keras_hooks.check_stored_value(optimizer.clock.calls)

        def run(gradients: list[Tensor], scheduled: dict[str, Tensor]) -> None:
            device.in_place = not (sharded or keras_hooks.in_stateless_scope())
            program([gradients], scheduled)

        return run

    def call_untouched(self, function: Callable[[], None]) -> None:
        with torch.no_grad():
            function()

    def as_gradient(self, gradient: Any, shape: Shape) -> Tensor | None:
        if not isinstance(gradient, torch.Tensor):
            gradient = ops.convert_to_tensor(gradient)
        if gradient.shape != shape:
            return None
        return gradient if gradient.layout is torch.strided else gradient.to_dense()
