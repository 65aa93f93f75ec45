"""What an optimizer keeps for the weights that it was built on."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import keras
import numpy as np

from keras_demon.backends.base import Shape
from keras_demon.hooks import keras_hooks
from keras_demon.tensors import Variable, working_dtype

# A small tensor costs per operation and a large one per byte, so only small ones are packed.
PACK_UP_TO = 4096
PACK_AT_LEAST = 8


@dataclass
class Block:
    """Weights that one call of the rule updates: a single one, or small ones end to end."""

    indices: list[int]
    shapes: list[Shape]
    weight_dtype: str
    decays: bool
    overwritten: bool  # Its "gradient" is its next value, as for Keras's float8 scales.
    slots: dict[str, Variable] = field(default_factory=dict)
    accumulator: Variable | None = None

    @cached_property
    def dtype(self) -> str:
        """The precision of its slots and arithmetic."""
        return working_dtype(self.weight_dtype)

    @property
    def kind(self) -> tuple[str, bool]:
        """Blocks of one kind go through the same equations."""
        return self.weight_dtype, self.decays

    @property
    def is_packed(self) -> bool:
        return len(self.indices) > 1

    @cached_property
    def shape(self) -> Shape:
        return (sum(map(math.prod, self.shapes)),) if self.is_packed else self.shapes[0]


class State:
    def __init__(self, optimizer: Any) -> None:
        self.weights = keras_hooks.built_weights(optimizer)
        self.shapes = [tuple(weight.shape) for weight in self.weights]
        self.averages = keras_hooks.moving_averages(optimizer)
        self.slot_names = set(optimizer.slots())
        self._initial = [(average, 0.0) for average in self.averages if average is not None]
        self.statistics = {}
        for name, value in optimizer.statistics().items():
            variable = optimizer.new_variable(f"statistic_{name}", value, working_dtype())
            self._initial.append((variable, value))
            self.statistics[name] = variable
        self.blocks = self._group(optimizer)
        for block in self.blocks:
            self._add_variables(optimizer, block)

    def _group(self, optimizer: Any) -> list[Block]:
        singles, small = [], defaultdict(list)
        for index, (weight, shape) in enumerate(zip(self.weights, self.shapes, strict=True)):
            overwritten = getattr(weight, "overwrite_with_gradient", False)
            decays = keras_hooks.decays(optimizer, weight)
            dtype = keras.backend.standardize_dtype(weight.dtype)
            block = Block([index], [shape], dtype, decays, overwritten)
            if math.prod(shape) > PACK_UP_TO or overwritten or keras_hooks.layout(weight):
                singles.append(block)
            else:
                device = getattr(getattr(weight, "value", weight), "device", None)
                small[block.kind, str(device)].append(block)
        packs = []
        for blocks in small.values():
            if len(blocks) < PACK_AT_LEAST:
                singles += blocks
            else:
                indices = [block.indices[0] for block in blocks]
                shapes = [self.shapes[index] for index in indices]
                packs.append(Block(indices, shapes, *blocks[0].kind, False))
        return sorted(singles + packs, key=lambda block: block.indices)

    def _add_variables(self, optimizer: Any, block: Block) -> None:
        first = self.weights[block.indices[0]]
        label = f"pack_{block.indices[0]}" if block.is_packed else path_of(first).replace("/", "_")

        def add(name: str, value: float, per_replica: bool = False) -> Variable:
            variable = optimizer.new_variable(
                f"{label}_{name}", value, block.dtype, block.shape, first, per_replica
            )
            self._initial.append((variable, value))
            return variable

        if not block.overwritten:
            block.slots = {name: add(name, value) for name, value in optimizer.slots().items()}
        if optimizer.gradient_accumulation_steps:
            block.accumulator = add("gradient_accumulator", 0.0, per_replica=True)

    def variables_of(self, block: Block) -> list[Variable]:
        """The weight and the slots of a block that is not packed."""
        return [self.weights[block.indices[0]], *block.slots.values()]

    @property
    def variables(self) -> list[Variable]:
        return [variable for variable, _ in self._initial]

    def reset(self) -> None:
        for variable, value in self._initial:
            variable.assign(np.full(tuple(variable.shape), value, working_dtype(variable.dtype)))


def path_of(weight: Variable) -> str:
    return getattr(weight, "path", None) or weight.name.replace(":", "_")
