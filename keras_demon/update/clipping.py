"""What happens to a summed gradient before the rule sees it: unscaling, then clipping."""

from collections.abc import Iterable

from keras import ops

from keras_demon.backends.base import Device, Scalars
from keras_demon.tensors import Tensor, working_dtype
from keras_demon.update.blocks import Block
from keras_demon.update.plan import Plan

CLIPPING = ("clipnorm", "clipvalue", "global_clipnorm")
_SHRINKAGE = "_global_shrinkage"


class Clipping:
    def __init__(self, plan: Plan, device: Device) -> None:
        self._device, options = device, plan.options
        self.kind = next((name for name in CLIPPING if name in plan.hyperparameters), None)
        window = options.gradient_accumulation_steps or 1
        self._divisor = (options.loss_scale_factor or 1) * window
        self.changes_gradients = self.kind is not None or self._divisor != 1
        self.is_global = self.kind == "global_clipnorm"

    def squared_norm(self, gradient: Tensor) -> Tensor:
        unscaled = self._unscale(gradient)
        return self._device.cast(ops.sum(unscaled * unscaled), working_dtype())

    def measure(self, squared_norms: Iterable[Tensor], values: Scalars) -> Scalars:
        """Under `global_clipnorm`, what `apply` needs among its values."""
        limit = self._device.tensors(values["global_clipnorm"])
        return {_SHRINKAGE: _shrinkage(sum(squared_norms, 0 * limit), limit)}

    def limit(self, values: Scalars) -> Tensor | None:
        if self.kind is None:
            return None
        return self._device.tensors(values[_SHRINKAGE if self.is_global else self.kind])

    def apply(self, block: Block, gradient: Tensor, limit: Tensor | None) -> Tensor:
        gradient, device = self._unscale(gradient), self._device
        if limit is None:
            return gradient
        limit = device.cast(limit, block.dtype)
        if self.is_global:
            return gradient * limit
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
