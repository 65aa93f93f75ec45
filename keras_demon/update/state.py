"""What an optimizer keeps for the weights that it was built on."""

import math
from collections.abc import ItemsView
from typing import Any

import numpy as np
from keras import ops

from keras_demon.backends.variables import Variables
from keras_demon.rule import ModelRule, Rule, Slot, Slots, slots_of
from keras_demon.tensors import Shape, Tensor, Variable, dtype_of, path_of, working_dtype
from keras_demon.update.blocks import Block

# What a slot that starts from its weight holds until that weight's first step. Unlike a flag, it
# follows its weight through packing, saving and freezing.
UNSET = float(np.finfo("float32").min)


class State:
    def __init__(
        self,
        rule: ModelRule,
        weights: list[Variable],
        blocks: list[Block],
        averages: list[Variable | None],
        variables: Variables,
        accumulates: bool,
    ) -> None:
        self.weights, self.blocks, self.averages = weights, blocks, averages
        self.shapes = [tuple(weight.shape) for weight in weights]
        self.block_of = {index: block for block in blocks for index in block.indices}
        self._variables = variables
        self._initial = [(average, 0.0) for average in averages if average is not None]
        self.statistics = {
            name: self.add(f"statistic_{name}", value, working_dtype())
            for name, value in rule.statistics().items()
        }
        for block in blocks:
            self._add_to_block(block, accumulates)

    def add(self, name: str, value: Any, dtype: str, *placement: Any) -> Variable:
        """A variable that `reset` puts back to `value`."""
        variable = self._variables.add(name, value, dtype, *placement)
        self._initial.append((variable, value))
        return variable

    def _add_to_block(self, block: Block, accumulates: bool) -> None:
        first, rule = self.weights[block.indices[0]], block.kind.rule
        label = f"pack_{block.indices[0]}" if block.is_packed else path_of(first).replace("/", "_")
        for name, slot in {} if block.overwritten else slots_of(rule).items():
            value = UNSET if callable(slot.initial) else slot.initial
            shape = block.shape if slot.shape is None else _own_shape(rule, name, slot, block.shape)
            block.slots[name] = self.add(f"{label}_{name}", value, block.dtype, shape, first)
        if accumulates:
            name = f"{label}_gradient_accumulator"
            block.accumulator = self.add(name, 0.0, block.dtype, block.shape, first, True)

    def variables_of(self, block: Block) -> list[Variable]:
        """The weight and the slots of a block that is not packed."""
        return [self.weights[block.indices[0]], *block.slots.values()]

    @property
    def variables(self) -> list[Variable]:
        return [variable for variable, _ in self._initial]

    def missing_slots(self) -> set[str]:
        """Those that a rule asks for now, and did not when it was built."""
        return {name for rule, slots in self._rules() for name in rule.slots().keys() - slots}

    def spare_slots(self) -> set[str]:
        """Those that a rule was built with, and no longer asks for."""
        return {name for rule, slots in self._rules() for name in slots.keys() - rule.slots()}

    def _rules(self) -> ItemsView[Rule, Slots]:
        return {b.kind.rule: b.slots for b in self.blocks if not b.overwritten}.items()

    def slots_of(self, index: int, weight: Tensor) -> Slots:
        """One weight's slots, outside a step."""
        block = self.block_of[index]
        slots = {name: ops.convert_to_tensor(variable) for name, variable in block.slots.items()}
        if block.is_packed:
            part = _part_of(block, index)
            slots = {name: ops.reshape(x[part], self.shapes[index]) for name, x in slots.items()}
        return started(block.kind.rule, slots, ops.cast(weight, block.dtype))

    def restart(self, index: int) -> None:
        """Let the slots that start from a weight start from it again."""
        block = self.block_of[index]
        for name, slot in slots_of(block.kind.rule).items():
            if callable(slot.initial):
                values = np.array(block.slots[name].numpy())
                values[_part_of(block, index) if block.is_packed else ...] = UNSET
                block.slots[name].assign(values)

    def reset(self) -> None:
        for variable, value in self._initial:
            dtype = dtype_of(variable)
            dtype = dtype if dtype.startswith("int") else working_dtype(dtype)
            variable.assign(np.full(tuple(variable.shape), value, dtype))


def started(rule: Rule, slots: Slots, weight: Tensor) -> Slots:
    """`slots`, with those that are still unset worked out from `weight`."""
    return slots | {
        name: ops.where(
            ops.equal(slots[name], UNSET), ops.cast(slot.initial(weight), weight.dtype), slots[name]
        )
        for name, slot in slots_of(rule).items()
        if callable(slot.initial) and name in slots
    }


def _part_of(pack: Block, index: int) -> slice:
    *before, own = map(math.prod, pack.shapes[: pack.indices.index(index) + 1])
    return slice(sum(before), sum(before) + own)


def _own_shape(rule: Rule, name: str, slot: Slot, shape: Shape) -> Shape:
    if rule.elementwise or rule.skips_idle_rows or slot.shape is None:
        raise ValueError(
            f"Slot {name!r} of {type(rule).__name__} has a shape of its own, so that rule cannot "
            "be `elementwise` or skip idle rows."
        )
    return tuple(slot.shape(shape))
