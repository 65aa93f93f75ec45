"""The part of a step that happens where some weights are kept."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from keras import ops

from keras_demon.backends.base import Device, Job, Scalars, Slices, select
from keras_demon.rule import Slots, Values
from keras_demon.tensors import Tensor
from keras_demon.update import averages
from keras_demon.update.block_rule import BlockRule
from keras_demon.update.blocks import Block, Kind
from keras_demon.update.clipping import Clipping
from keras_demon.update.plan import GO, Plan
from keras_demon.update.sparse import SparseUpdate
from keras_demon.update.state import started

ByBlock: TypeAlias = dict[int, Any]  # By the index of each block's first weight.


class SiteUpdate:
    """Updates those weights in `blocks` that are among the `indices` of a step."""

    def __init__(
        self, plan: Plan, blocks: list[Block], indices: Sequence[int], device: Device
    ) -> None:
        self.site = blocks[0].kind.site
        self._plan, self._state, self._device = plan, plan.state, device
        self._all_blocks = blocks
        self.given = {index for block in blocks for index in block.indices}.intersection(indices)
        self.blocks = {b.indices[0]: b for b in blocks if not self.given.isdisjoint(b.indices)}
        self._packs = {key: block for key, block in self.blocks.items() if block.is_packed}
        self._partial = {k for k, b in self._packs.items() if not self.given.issuperset(b.indices)}
        self._clipping = Clipping(plan, device)
        moved = (block for block in self.blocks.values() if not block.overwritten)
        self._rules = {block.kind: BlockRule(plan, block, device) for block in moved}
        self._prepare = device.formula(self._prepared)
        self._sparse: dict[int, SparseUpdate] = {}
        self._apart: ByBlock = {}
        # Rescaling a gradient in one program and applying it in another would add two passes.
        if device.uses_xla and not self._clipping.changes_gradients:
            programs = {
                kind: device.compile(functools.partial(self._move_apart, rule))
                for kind, rule in self._rules.items()
            }
            self._apart = {k: programs[b.kind] for k, b in self.blocks.items() if b.gains_apart}

    # Gradients.

    def gather(self, by_weight: dict[int, Tensor]) -> ByBlock:
        device = self._device

        def of_block(block: Block) -> Tensor:
            dtype = block.dtype
            parts = [
                device.cast(by_weight[index], dtype)
                if index in by_weight
                else ops.zeros(self._state.shapes[index], dtype)
                for index in block.indices
            ]
            if block.is_packed:
                return device.join(list(map(device.dense, parts, block.shapes)))
            return parts[0]

        return {key: of_block(block) for key, block in self.blocks.items()}

    def settle(self, gradients: ByBlock, keep_slices: bool) -> ByBlock:
        """Each gradient as a dense tensor, or as the slices that the update will work from."""
        device = self._device
        return {
            key: (keep_slices and block.takes_slices and device.slices(gradients[key]))
            or device.dense(gradients[key], block.shape)
            for key, block in self.blocks.items()
        }

    def accumulate(self, gradients: ByBlock, go: Tensor | None) -> None:
        for key, block in self.blocks.items():
            held, gradient = self._device.read(block.accumulator), gradients[key]
            total = ops.maximum(held, gradient) if block.overwritten else held + gradient
            self._device.write(block.accumulator, select(go, total, held))

    def take_accumulated(self) -> ByBlock:
        totals = {k: ops.copy(self._device.read(b.accumulator)) for k, b in self.blocks.items()}
        for block in self._all_blocks:
            self._device.write(block.accumulator, ops.zeros(block.shape, block.dtype))
        return totals

    def squared_norms(self, dense: ByBlock) -> list[Tensor]:
        kept = (g for key, g in dense.items() if not self.blocks[key].overwritten)
        return list(map(self._clipping.squared_norm, kept))

    def sparse(self, key: int) -> SparseUpdate:
        if key not in self._sparse:
            block = self.blocks[key]
            self._sparse[key] = SparseUpdate(self._plan, block, self._device, self._clipping)
        return self._sparse[key]

    def clip(self, dense: ByBlock, values: Scalars) -> ByBlock:
        limit, blocks = self._clipping.limit(values), self.blocks
        return {
            key: g if blocks[key].overwritten else self._clipping.apply(blocks[key], g, limit)
            for key, g in dense.items()
        }

    # Weights.

    def join_packs(self) -> ByBlock:
        """Outside the compiled rule: there, packing would make XLA compile for seconds."""
        read, weights = self._device.read, self._state.weights
        join = self._device.join
        return {k: join([read(weights[i]) for i in b.indices]) for k, b in self._packs.items()}

    def split_packs(self, packs: ByBlock) -> None:
        device, weights = self._device, self._state.weights
        for key, flat in packs.items():
            block = self.blocks[key]
            parts = zip(block.indices, device.split(flat, block.shapes), strict=True)
            device.write_all([(weights[i], part) for i, part in parts if i in self.given])

    def read_slots(self, packs: ByBlock) -> dict[int, Slots]:
        def of_block(key: int, block: Block) -> Slots:
            weight = packs[key] if block.is_packed else self._device.read(self._state.weights[key])
            slots = {name: self._device.read(variable) for name, variable in block.slots.items()}
            return started(block.kind.rule, slots, self._device.cast(weight, block.dtype))

        return {key: of_block(key, b) for key, b in self.blocks.items() if not b.overwritten}

    def move(
        self, dense: ByBlock, packs: ByBlock, values: Scalars, multipliers: Any
    ) -> tuple[ByBlock, dict[int, Scalars]]:
        """Returns the new packed weights, and the values that `move_the_rest` needs."""
        device = self._device
        alike = None if multipliers is None else device.equals(multipliers)
        prepared: dict[int, Scalars] = {}
        jobs: dict[tuple[Kind, int], ByBlock] = defaultdict(dict)
        after, for_the_rest = {}, {}
        for key, block in self.blocks.items():
            if block.overwritten:
                weight = self._state.weights[key]
                old = device.cast(device.read(weight), block.dtype)
                device.write(weight, select(values.get(GO), dense[key], old))
                continue
            group = 0 if alike is None else alike[key]
            if group not in prepared:
                prepared[group] = self._prepare(values, alike and multipliers[group])
            if key not in dense or key in self._apart:
                for_the_rest[group] = prepared[group]
            elif key in self._partial:
                after[key] = self._move_part(block, prepared[group], dense[key], packs[key])
            elif block.is_packed:
                jobs[block.kind, group][key] = Job(dense[key], [*block.slots.values()], packs[key])
            else:
                jobs[block.kind, group][key] = Job(dense[key], self._state.variables_of(block))
        for (kind, group), own in jobs.items():
            rewrite = device.rewrite_elements if kind.is_elementwise else device.rewrite
            if len(own) > 1 and self.blocks[next(iter(own))].gains_stacked:
                rewrite = device.rewrite_stacked
            flats = rewrite(self._rules[kind], prepared[group], list(own.values()))
            for key, flat in zip(filter(packs.__contains__, own), flats, strict=True):
                after[key] = device.cast(flat, kind.weight_dtype)
        return after, for_the_rest

    def move_the_rest(self, gradients: ByBlock, values: dict[int, Scalars]) -> None:
        """The blocks that have programs of their own."""
        for key, block in self.blocks.items():
            own = values.get(key if self._plan.multipliers.are_on else 0, {})
            if isinstance(gradients[key], Slices):
                self.sparse(key)(gradients[key], own)
            elif key in self._apart:
                variables = list(map(self._device.own, self._state.variables_of(block)))
                self._apart[key](variables, gradients[key], own)

    def average(self, values: Scalars) -> None:
        for block in self._all_blocks:
            averages.average(self._plan, self._device, block, values)

    def _prepared(self, values: Scalars, multiplier: Tensor | None) -> Scalars:
        h = Values(**values)
        if multiplier is not None:
            h.learning_rate = h.learning_rate * multiplier
        self._plan.rule.prepare(h)
        return vars(h)

    def _move_apart(
        self, rule: BlockRule, variables: list[Any], gradient: Tensor, values: Scalars
    ) -> None:
        self._device.rewrite(rule, values, [Job(gradient, variables)])

    def _move_part(self, pack: Block, values: Scalars, gradient: Tensor, weight: Tensor) -> Tensor:
        """A weight that has no gradient keeps its part of a packed slot."""
        device, slots = self._device, list(pack.slots.values())
        given = [index in self.given for index in pack.indices]
        mask = np.repeat(given, list(map(math.prod, pack.shapes)))
        before = list(map(device.read, slots))
        weight, *new = self._rules[pack.kind](device.tensors(values), gradient, weight, *before)
        kept = [ops.where(mask, *pair) for pair in zip(new, before, strict=True)]
        device.write_all(list(zip(slots, kept, strict=True)))
        return device.cast(weight, pack.kind.weight_dtype)
