"""The dense gradient's result from a sparse gradient, without making it dense."""

from functools import partial

from keras import ops

from keras_demon.backends.base import Device, Job, Scalars, Slices
from keras_demon.rule import rests, slots_of
from keras_demon.tensors import Tensor, Variable
from keras_demon.update.block_rule import BlockRule
from keras_demon.update.blocks import Block
from keras_demon.update.clipping import Clipping
from keras_demon.update.plan import Plan

# With fewer rows than this for each slice, a pass over all of them is quicker.
ROWS_PER_SLICE = 8


class SparseUpdate:
    """Updates one weight and its slots."""

    def __init__(self, plan: Plan, block: Block, device: Device, clipping: Clipping) -> None:
        self._block, self._device, self._clipping = block, device, clipping
        self._rule, rule = BlockRule(plan, block, device), block.kind.rule
        self._variables = plan.state.variables_of(block)
        # A slot that starts from the weight starts in every row at the first step.
        starts = any(callable(slot.initial) for slot in slots_of(rule).values())
        rests_by_itself = rests(rule) and not (
            self._rule.decays or starts or plan.state.spare_slots()
        )
        self._rests = rests_by_itself or rule.skips_idle_rows
        exact = block.kind.weight_dtype == block.dtype and clipping.kind is None
        self._adds = rests_by_itself and exact and rule.is_linear()
        self._add = device.compile(self._add_slices)
        self._some = device.compile(self._move_given_rows)
        self._all = device.compile(self._move_all_rows)

    def squared_norm(self, slices: Slices) -> Tensor:
        return self._clipping.squared_norm(self._merge(slices)[0])

    def __call__(self, slices: Slices, values: Scalars) -> None:
        slices = self._device.pad(slices)
        if self._adds:
            self._add(slices, values)
        elif self._rests:
            few = ops.size(slices.indices) <= self._block.shape[0] // ROWS_PER_SLICE
            some, every = (partial(move, slices, values) for move in (self._some, self._all))
            self._device.choose(few, some, every)
        else:
            self._all(slices, values)

    def _clip(self, rows: Tensor, values: Scalars) -> Tensor:
        return self._clipping.apply(self._block, rows, self._clipping.limit(values))

    def _merge(self, slices: Slices) -> tuple[Tensor, Tensor]:
        """A table with each row's sum once and zeros elsewhere, and each row's place in it."""
        end = ops.size(slices.indices) + 1
        places = ops.segment_max(ops.arange(1, end), slices.indices, self._block.shape[0])
        places = ops.maximum(places, 0)  # For the rows that have no slice.
        return ops.segment_sum(slices.values, ops.take(places, slices.indices), end), places

    def _move_all_rows(self, slices: Slices, values: Scalars) -> None:
        sums, places = self._merge(slices)
        # XLA looks each row up as it goes, and never stores this gradient.
        gradient = ops.take(self._clip(sums, values), places, axis=0)
        self._device.rewrite(self._rule, values, [Job(gradient, self._variables)])

    def _move_given_rows(self, slices: Slices, values: Scalars) -> None:
        sums, places = self._merge(slices)
        clipped = self._clip(sums, values)
        gradient = ops.take(clipped, ops.take(places, slices.indices), axis=0)
        old = [ops.take(self._device.read(v), slices.indices, axis=0) for v in self._variables]
        for variable, rows in zip(self._variables, self._rule(values, gradient, *old), strict=True):
            self._scatter(variable, slices.indices, rows)

    def _add_slices(self, slices: Slices, values: Scalars) -> None:
        gradient = self._clip(slices.values, values)
        (change,) = self._rule(values, gradient, ops.zeros_like(gradient))
        self._scatter(self._variables[0], slices.indices, change, "add")

    def _scatter(
        self, variable: Variable, indices: Tensor, rows: Tensor, reduction: str | None = None
    ) -> None:
        whole = self._device.read(variable)
        rows = self._device.cast(rows, whole.dtype)
        self._device.write(variable, ops.scatter_update(whole, indices[:, None], rows, reduction))
