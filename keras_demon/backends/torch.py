"""torch: eager, as in Keras itself, unless `jit_compile=True` asks for `torch.compile`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from keras import ops

from keras_demon import keras_hooks
from keras_demon.backends.base import Backend, Device, Program, Replicas, Runner, Shape
from keras_demon.tensors import Tensor, Variable

_CHUNK = 2**18  # Values at a time, so that intermediate results stay in the cache.


class _TorchDevice(Device):
    def __init__(self, compiled: bool) -> None:
        self._compiled = compiled
        # Going through a Keras variable costs more than updating a small one.
        self.in_place = False

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return torch.compile(function) if self._compiled else function

    def read(self, variable: Variable) -> Tensor:
        return keras_hooks.stored_value(variable) if self.in_place else variable.value

    def write_all(self, pairs: Sequence[tuple[Variable, Tensor]]) -> None:
        if self.in_place:
            torch._foreach_copy_([self.read(v) for v, _ in pairs], [value for _, value in pairs])
        else:
            super().write_all(pairs)

    def rewrite(
        self, variables: list[Variable], function: Callable[..., list[Tensor]], other: Tensor
    ) -> None:
        values = list(map(self.read, variables))
        in_chunks = other.is_cpu and other.numel() > _CHUNK and not self._compiled
        if not (in_chunks and self.in_place and all(value.is_contiguous() for value in values)):
            return super().rewrite(variables, function, other)
        chunks = [tensor.reshape(-1).split(_CHUNK) for tensor in (other, *values)]
        for other_chunk, *own in zip(*chunks, strict=True):
            torch._foreach_copy_(own, function(other_chunk, *own))

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        return tensor.to(getattr(torch, dtype))

    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        return torch.cat([tensor.reshape(-1) for tensor in tensors])

    def split(self, flat: Tensor, shapes: Sequence[Shape]) -> list[Tensor]:
        parts = flat.split([math.prod(shape) for shape in shapes])
        return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


class TorchBackend(Backend):
    def _make_runner(self, optimizer: Any, make_program: Callable[[Replicas], Program]) -> Runner:
        device = _TorchDevice(optimizer.jit_compile is True)
        program = make_program(Replicas([device]))
        sharded = any(map(keras_hooks.layout, optimizer.state.weights))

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
        return gradient.to_dense() if gradient.shape == shape else None
