"""What happens to a summed gradient before the rule sees it: unscaling, then clipping."""

from collections.abc import Iterable
from typing import Any

from keras import ops

from keras_demon.backends.base import Device
from keras_demon.tensors import Tensor, working_dtype
from keras_demon.update.state import Block

CLIPPING = ("clipnorm", "clipvalue", "global_clipnorm")


class Clipping:
    def __init__(self, optimizer: Any, device: Device) -> None:
        self._device = device
        self.kind = next((name for name in CLIPPING if name in optimizer.settings), None)
        accumulation = optimizer.gradient_accumulation_steps or 1
        self._divisor = (optimizer.loss_scale_factor or 1) * accumulation

    @property
    def changes_gradients(self) -> bool:
        return self.kind is not None or self._divisor != 1

    @property
    def is_global(self) -> bool:
        return self.kind == "global_clipnorm"

    def squared_norm(self, gradient: Tensor) -> Tensor:
        unscaled = self._unscale(gradient)
        return self._device.cast(ops.sum(unscaled * unscaled), working_dtype())

    def measure(self, squared_norms: Iterable[Tensor], h: Any) -> None:
        """Under `global_clipnorm`, call this before `apply`."""
        h.global_shrinkage = _shrinkage(sum(squared_norms), h.global_clipnorm)

    def apply(self, block: Block, gradient: Tensor, h: Any) -> Tensor:
        gradient, device = self._unscale(gradient), self._device
        if self.kind is None:
            return gradient
        if self.is_global:
            return gradient * device.cast(h.global_shrinkage, block.dtype)
        limit = device.cast(getattr(h, self.kind), block.dtype)
        if self.kind == "clipvalue":
            return ops.clip(gradient, -limit, limit)
        parts = device.split(gradient, block.shapes) if block.is_packed else [gradient]
        clipped = [part * _shrinkage(ops.sum(part * part), limit) for part in parts]
        return device.join(clipped) if block.is_packed else clipped[0]

    def _unscale(self, gradient: Tensor) -> Tensor:
        return gradient if self._divisor == 1 else gradient / self._divisor


def _shrinkage(squared_norm: Tensor, limit: Tensor) -> Tensor:
    norm = ops.sqrt(squared_norm)
    return ops.where(norm <= limit, ops.ones_like(norm), limit / norm)
