"""The dense gradient's result from a sparse gradient, without making it dense."""

from functools import partial
from typing import Any

from keras import ops

from keras_demon.backends.base import Device, Slices
from keras_demon.tensors import Tensor, Variable
from keras_demon.update.block_rule import BlockRule
from keras_demon.update.clipping import Clipping
from keras_demon.update.state import Block

# With fewer rows than this for each slice, a pass over all of them is quicker.
ROWS_PER_SLICE = 8


class SparseUpdate:
    """Updates one weight and its slots."""

    def __init__(self, optimizer: Any, block: Block, device: Device, clipping: Clipping) -> None:
        self._block, self._device, self._clipping = block, device, clipping
        self._rule = BlockRule(optimizer, block, device)
        self._variables = optimizer.state.variables_of(block)
        # A subclass that brings its own rule does not inherit what was said of another.
        author = next(cls for cls in type(optimizer).mro() if "rule" in vars(cls))
        known = "rests" in vars(author) and not self._rule.decays
        self._rests = known and optimizer.rests()
        exact = block.weight_dtype == block.dtype and clipping.kind is None
        self._adds = self._rests and exact and optimizer.is_linear()
        self._add = device.compile(self._add_slices)
        self._some = device.compile(self._move_given_rows)
        self._all = device.compile(self._move_all_rows)

    def squared_norm(self, slices: Slices) -> Tensor:
        return self._clipping.squared_norm(self._merge(slices)[0])

    def __call__(self, slices: Slices, values: dict[str, Tensor]) -> None:
        slices = self._device.pad(slices)
        if self._adds:
            self._add(slices, values)
        elif self._rests:
            few = ops.size(slices.indices) <= self._block.shape[0] // ROWS_PER_SLICE
            some, every = (partial(move, slices, values) for move in (self._some, self._all))
            self._device.choose(few, some, every)
        else:
            self._all(slices, values)

    def _merge(self, slices: Slices) -> tuple[Tensor, Tensor]:
        """A table with each row's sum once and zeros elsewhere, and each row's place in it."""
        end = ops.size(slices.indices) + 1
        places = ops.segment_max(ops.arange(1, end), slices.indices, self._block.shape[0])
        places = ops.maximum(places, 0)  # For the rows that have no slice.
        return ops.segment_sum(slices.values, ops.take(places, slices.indices), end), places

    def _move_all_rows(self, slices: Slices, values: dict[str, Tensor]) -> None:
        h, (sums, places) = self._rule.hyperparameters(values), self._merge(slices)
        # XLA looks each row up as it goes, and never stores this gradient.
        gradient = ops.take(self._clipping.apply(self._block, sums, h), places, axis=0)
        self._device.rewrite(self._rule, h, [(gradient, self._variables)])

    def _move_given_rows(self, slices: Slices, values: dict[str, Tensor]) -> None:
        h, (sums, places) = self._rule.hyperparameters(values), self._merge(slices)
        clipped = self._clipping.apply(self._block, sums, h)
        gradient = ops.take(clipped, ops.take(places, slices.indices), axis=0)
        old = [ops.take(self._device.read(v), slices.indices, axis=0) for v in self._variables]
        for variable, rows in zip(self._variables, self._rule(h, gradient, *old), strict=True):
            self._scatter(variable, slices.indices, rows)

    def _add_slices(self, slices: Slices, values: dict[str, Tensor]) -> None:
        h = self._rule.hyperparameters(values)
        gradient = self._clipping.apply(self._block, slices.values, h)
        (change,) = self._rule(h, gradient, ops.zeros_like(gradient))
        self._scatter(self._variables[0], slices.indices, change, "add")

    def _scatter(
        self, variable: Variable, indices: Tensor, rows: Tensor, reduction: str | None = None
    ) -> None:
        whole = self._device.read(variable)
        rows = self._device.cast(rows, whole.dtype)
        self._device.write(variable, ops.scatter_update(whole, indices[:, None], rows, reduction))
