"""An optimizer's rule and weight decay, as one function of a block's values."""

from types import SimpleNamespace
from typing import Any

import keras
from keras import ops

from keras_demon.backends.base import Device
from keras_demon.tensors import Tensor, working_dtype
from keras_demon.update.state import Block


class BlockRule:
    """Serves every block of one `Block.kind`."""

    def __init__(self, optimizer: Any, block: Block, device: Device) -> None:
        self._optimizer, self._block, self._device = optimizer, block, device
        self.decays = block.decays and "weight_decay" in optimizer.settings

    def __call__(self, h: Any, gradient: Tensor, weight: Tensor, *slots: Tensor) -> list[Tensor]:
        """The new weight and slots, in the block's precision."""
        weight = self._device.cast(weight, self._block.dtype)
        if self.decays:
            rate = h.learning_rate if self._optimizer.scale_weight_decay else 1
            weight = weight - weight * (h.weight_decay * rate)
        elif self._device.uses_xla:
            # XLA's CPU kernel for a lone addition is slower than for one with a product in it.
            weight = weight * (1 + 0 * h.learning_rate)
        named = dict(zip(self._block.slots, slots, strict=True))
        weight, new = self._optimizer.rule(weight, gradient, named, h)
        return [weight, *(new[name] for name in self._block.slots)]

    def hyperparameters(self, values: dict[str, Any]) -> SimpleNamespace:
        """This step's `values` in the block's precision."""
        if self._block.dtype != working_dtype():
            values = keras.tree.map_structure(lambda x: ops.cast(x, self._block.dtype), values)
        return SimpleNamespace(**values)
