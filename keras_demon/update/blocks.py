"""Which weights are updated together, in which way, and where."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from keras_demon.backends.base import Backend, Site
from keras_demon.hooks import keras_hooks
from keras_demon.rule import Rule
from keras_demon.tensors import Shape, Variable, dtype_of, working_dtype

# A small tensor costs per operation and a large one per byte, so only small ones are packed.
PACK_UP_TO = 4096
PACK_AT_LEAST = 8
APART_FROM = 2**20
STACK_UP_TO = 2**17  # Values in a weight and its slots. Stacking copies them all.


class Kind(NamedTuple):
    """Blocks of one kind go through the same equations."""

    rule: Rule
    weight_dtype: str
    decays: bool
    site: Site

    @property
    def is_elementwise(self) -> bool:
        """Whether its weights may be joined and cut anywhere."""
        return self.rule.elementwise and not self.rule.skips_idle_rows


@dataclass
class Block:
    """Weights that one call of the rule updates: a single one, or small ones end to end."""

    indices: list[int]
    shapes: list[Shape]
    kind: Kind
    overwritten: bool = False  # Its "gradient" is its next value, as for Keras's float8 scales.
    slots: dict[str, Variable] = field(default_factory=dict)
    accumulator: Variable | None = None

    @cached_property
    def dtype(self) -> str:
        """The precision of its slots and arithmetic."""
        return working_dtype(self.kind.weight_dtype)

    @cached_property
    def is_packed(self) -> bool:
        return len(self.indices) > 1

    @cached_property
    def shape(self) -> Shape:
        return (sum(map(math.prod, self.shapes)),) if self.is_packed else self.shapes[0]

    @property
    def takes_slices(self) -> bool:
        """Whether a sparse gradient may stay sparse."""
        return self.kind.rule.elementwise and not (self.is_packed or self.overwritten)

    @property
    def is_large(self) -> bool:
        return math.prod(self.shape) >= APART_FROM

    @cached_property
    def gains_stacked(self) -> bool:
        size = math.prod(self.shape) + sum(math.prod(slot.shape) for slot in self.slots.values())
        return self.kind.rule.stacks and size <= STACK_UP_TO

    @property
    def gains_apart(self) -> bool:
        """In a program of its own, its passes follow one another while it is still in the cache."""
        return self.takes_slices and self.is_large


def form_blocks(
    rules: list[Rule], weights: list[Variable], decays: list[bool], backend: Backend, pack: bool
) -> list[Block]:
    singles, small = [], defaultdict(list)
    for index, weight in enumerate(weights):
        kind = Kind(rules[index], dtype_of(weight), decays[index], backend.site_of(weight))
        overwritten = getattr(weight, "overwrite_with_gradient", False)
        block = Block([index], [tuple(weight.shape)], kind, overwritten)
        packable = pack and kind.is_elementwise and not (overwritten or keras_hooks.layout(weight))
        if packable and math.prod(block.shape) <= PACK_UP_TO:
            small[kind].append(block)
        else:
            singles.append(block)
    for kind, blocks in small.items():
        if len(blocks) < PACK_AT_LEAST:
            singles += blocks
        else:
            singles.append(Block([b.indices[0] for b in blocks], [b.shape for b in blocks], kind))
    return sorted(singles, key=lambda block: block.indices)
