"""torch: eager, as in Keras itself, unless `jit_compile=True` asks for `torch.compile`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from keras import ops

from keras_demon.backends.base import Backend, Device, Program, Replicas, Runner, Shape
from keras_demon.tensors import Tensor


class _TorchDevice(Device):
    def __init__(self, compiled: bool) -> None:
        self._compiled = compiled

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return torch.compile(function) if self._compiled else function

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        return tensor.to(getattr(torch, dtype))

    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        return torch.cat([tensor.reshape(-1) for tensor in tensors])

    def split(self, flat: Tensor, shapes: Sequence[Shape]) -> list[Tensor]:
        parts = flat.split([math.prod(shape) for shape in shapes])
        return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


class TorchBackend(Backend):
    def _make_runner(self, optimizer: Any, make_program: Callable[[Replicas], Program]) -> Runner:
        program = make_program(Replicas([_TorchDevice(optimizer.jit_compile is True)]))
        return lambda gradients, scheduled: program([gradients], scheduled)

    def call_untouched(self, function: Callable[[], None]) -> None:
        with torch.no_grad():
            function()

    def as_gradient(self, gradient: Any, shape: Shape) -> Tensor | None:
        if not isinstance(gradient, torch.Tensor):
            gradient = ops.convert_to_tensor(gradient)
        return gradient.to_dense() if gradient.shape == shape else None
