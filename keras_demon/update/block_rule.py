"""A rule, with weight decay and all else that goes round it, as one function of a block."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_demon.backends.base import Device, Scalars, T, select
from keras_demon.rule import Slots, Values, slots_of
from keras_demon.tensors import Tensor, dtype_of, working_dtype
from keras_demon.update.blocks import Block
from keras_demon.update.followers import Followed
from keras_demon.update.plan import GO, Plan
from keras_demon.update.state import started


class _BranchingValues(Values):
    """Where nothing is recorded or packed, periodic work can be left undone."""

    def _choose(self, condition: Tensor, then: Callable[[], T], other: Callable[[], T]) -> T:
        return self._device.choose(condition, then, other)


class BlockRule:
    """Serves every block of one `Block.kind`."""

    def __init__(self, plan: Plan, block: Block, device: Device) -> None:
        self._block, self._rule, self._device = block, block.kind.rule, device
        self._scales_decay = plan.options.scale_weight_decay
        self._starts_from_weight = any(callable(x.initial) for x in slots_of(self._rule).values())
        self.decays = block.kind.decays and "weight_decay" in plan.hyperparameters

    def __call__(
        self, values: Scalars, gradient: Tensor, weight: Tensor, *slots: Tensor
    ) -> list[Tensor]:
        """The new weight and slots, in the block's precision."""
        h, weight = self._values(values), self._device.cast(weight, self._block.dtype)
        named = dict(zip(self._block.slots, slots, strict=True))
        named = started(self._rule, named, weight) if self._starts_from_weight else named
        new = self._checked(weight, *self._rule.rule(self._decay(weight, h), gradient, named, h))
        if (self._rule.inner if isinstance(self._rule, Followed) else self._rule).skips_idle_rows:
            across = tuple(range(1, len(gradient.shape)))
            busy = ops.not_equal(gradient, 0)
            busy = ops.any(busy, axis=across, keepdims=True) if across else busy
            new = [select(busy, *x) for x in zip(new, (weight, *named.values()), strict=True)]
        if isinstance(self._rule, Followed):
            moved = dict(zip(named, new[1:], strict=True))
            new = self._checked(weight, *self._rule.after(new[0], moved, h))
        return [select(values.get(GO), *pair) for pair in zip(new, (weight, *slots), strict=True)]

    def _values(self, values: Scalars) -> Values:
        values = in_precision(values, self._block.dtype)
        if self._rule.elementwise:
            return Values(**values)
        return _BranchingValues(**values, _device=self._device)

    def _decay(self, weight: Tensor, h: Values) -> Tensor:
        if self._rule.owns_weight_decay and not self.decays:
            h.weight_decay = h.shrinkage = 0 * h.learning_rate
        elif self.decays:
            shrinkage = h.weight_decay * h.learning_rate if self._scales_decay else h.weight_decay
            if not self._rule.owns_weight_decay:
                return weight - weight * shrinkage
            h.shrinkage = shrinkage
        elif self._device.uses_xla:
            # XLA's CPU kernel for a lone addition is slower than for one with a product in it.
            return weight * (1 + 0 * h.learning_rate)
        return weight

    def _checked(self, old: Tensor, weight: Tensor, slots: Slots) -> list[Tensor]:
        author = type(self._rule).__name__
        if missing := [name for name in self._block.slots if name not in slots]:
            raise ValueError(
                f"The rule of {author} must return every slot, but left out {missing}."
            )
        if None not in old.shape and tuple(weight.shape) != tuple(old.shape):
            raise ValueError(
                f"The rule of {author} returned a weight of shape {tuple(weight.shape)} for one "
                f"of shape {tuple(old.shape)}."
            )
        return [weight, *(slots[name] for name in self._block.slots)]


def in_precision(values: Scalars, dtype: str) -> Scalars:
    """`values`, with the floats among them in `dtype`."""

    def cast(value: Any) -> Any:
        is_float = hasattr(value, "dtype") and dtype_of(value).startswith("float")
        return ops.cast(value, dtype) if is_float else value

    return values if dtype == working_dtype() else keras.tree.map_structure(cast, values)
