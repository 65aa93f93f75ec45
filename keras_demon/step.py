"""One call of `apply`: accumulate, sum over replicas, clip, decay, apply the rule, average."""

import functools
import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_demon.backends.base import Device, Replicas
from keras_demon.state import Block
from keras_demon.tensors import Tensor, working_dtype

CLIPPING = ("clipnorm", "clipvalue", "global_clipnorm")
APART_FROM = 2**20


class Step:
    """Updates the weights with the given indices on every local device, in lockstep."""

    def __init__(self, optimizer: Any, indices: Sequence[int], replicas: Replicas) -> None:
        self._replicas = replicas
        self._accumulation = optimizer.gradient_accumulation_steps
        self._copies = [_DeviceStep(optimizer, indices, device) for device in replicas.devices]
        if replicas.count > 1 and any(block.overwritten for block in optimizer.state.blocks):
            raise ValueError("float8 training on several tf.distribute replicas is not supported.")

    def __call__(self, gradients: list[list[Tensor]], scheduled: dict[str, Tensor]) -> None:
        def update() -> None:
            self._each(lambda copy, own: copy.update(own, scheduled), summed)
            if not self._accumulation:
                self._each(lambda copy: copy.finish(scheduled))

        def sum_and_update() -> None:
            own = self._each(_DeviceStep.take_accumulated) if self._accumulation else gathered
            summed[:] = self._each(_DeviceStep.densify, self._replicas.sum(own))
            if self._replicas.count == 1:
                update()
            else:  # Keras's loss scaler sees only the first replica's overflow.
                with first.device.scope():
                    finite = first.all_finite(summed[0])
                self._replicas.when(finite, update)

        first = self._copies[0]
        summed: list[list[Tensor]] = []
        gathered = self._each(_DeviceStep.gather, gradients)
        if self._accumulation:
            self._each(lambda copy, own: copy.accumulate(copy.densify(own)), gathered)
            self._replicas.when(first.ends_accumulation(), sum_and_update)
            self._each(lambda copy: copy.finish(scheduled))
        else:
            sum_and_update()

    def _each(self, action: Callable[..., Any], *arguments: list[Any]) -> list[Any]:
        results = []
        for copy, *own in zip(self._copies, *arguments, strict=True):
            with copy.device.scope():
                results.append(action(copy, *own))
        return results


class _DeviceStep:
    """One device's share of a step. After `gather`, gradients come one per block."""

    def __init__(self, optimizer: Any, indices: Sequence[int], device: Device) -> None:
        self.device = device
        self._optimizer, self._state = optimizer, optimizer.state
        self._accumulation = optimizer.gradient_accumulation_steps
        self._divisor = (optimizer.loss_scale_factor or 1) * (self._accumulation or 1)
        self._place = {index: place for place, index in enumerate(indices)}
        self._blocks = [b for b in self._state.blocks if self._place.keys() & b.indices]
        self.accumulate = device.compile(self._accumulate)
        self.all_finite = device.compile(self._all_finite)
        self._apply_rule = device.compile(self._apply_rule_to_blocks)
        self._average = device.compile(self._average_weights)
        self._apart = self._choose_blocks_apart() if device.uses_xla else {}

    def _choose_blocks_apart(self) -> dict[int, Callable[..., None]]:
        """A large weight gets a program of its own, in which its passes follow one another while
        it is still in the cache. Not if its gradient is rescaled, which would add two passes."""
        clipped = any(name in self._optimizer.settings for name in CLIPPING)
        apart = {}
        programs: dict[tuple[str, bool], Callable[..., None]] = {}
        for place, block in enumerate(self._blocks):
            large = math.prod(block.shape) >= APART_FROM and not block.is_packed
            if large and not (clipped or block.overwritten or self._divisor != 1):
                program = self.device.compile(functools.partial(self._apply_rule_apart, block))
                apart[place] = programs.setdefault((block.dtype, block.decays), program)
        return apart

    def gather(self, gradients: list[Tensor]) -> list[Tensor]:
        def of_weight(block: Block, index: int) -> Tensor:
            if index not in self._place:
                return ops.zeros(self._state.shapes[index], block.dtype)
            return self.device.cast(gradients[self._place[index]], block.dtype)

        return [
            self.device.join([self.device.dense(of_weight(block, i)) for i in block.indices])
            if block.is_packed
            else of_weight(block, block.indices[0])
            for block in self._blocks
        ]

    def densify(self, gradients: list[Tensor]) -> list[Tensor]:
        return list(map(self.device.dense, gradients))

    def _accumulate(self, gradients: list[Tensor]) -> None:
        for block, gradient in zip(self._blocks, gradients, strict=True):
            held = self.device.read(block.accumulator)
            total = ops.maximum(held, gradient) if block.overwritten else held + gradient
            self.device.write(block.accumulator, total)

    def ends_accumulation(self) -> Tensor:
        return ops.equal((self._calls() + 1) % self._accumulation, 0)

    def take_accumulated(self) -> list[Tensor]:
        totals = [ops.copy(self.device.read(block.accumulator)) for block in self._blocks]
        for block in self._state.blocks:
            self.device.write(block.accumulator, ops.zeros(block.shape, block.dtype))
        return totals

    def _all_finite(self, gradients: list[Tensor]) -> Tensor:
        return ops.isfinite(sum(ops.cast(ops.sum(g * 0), "float32") for g in gradients))

    def update(self, gradients: list[Tensor], scheduled: dict[str, Tensor]) -> None:
        # Packing stays outside the compiled rule: there it would make XLA compile for seconds.
        device, weights = self.device, self._state.weights
        packs = [block for block in self._blocks if block.is_packed]
        before = [device.join([device.read(weights[i]) for i in pack.indices]) for pack in packs]
        after, values = self._apply_rule(gradients, before, scheduled)
        for place, program in self._apart.items():
            block = self._blocks[place]
            variables = [weights[block.indices[0]], *block.slots.values()]
            program(list(map(device.own, variables)), gradients[place], values)
        for pack, flat in zip(packs, after, strict=True):
            parts = zip(pack.indices, device.split(flat, pack.shapes), strict=True)
            device.write_all([(weights[i], part) for i, part in parts if i in self._place])

    def _apply_rule_to_blocks(
        self, gradients: list[Tensor], packs: list[Tensor], scheduled: dict[str, Tensor]
    ) -> tuple[list[Tensor], dict[str, Tensor]]:
        """Returns the new packed weights, and this step's values if any blocks are left apart."""
        device, weights = self.device, self._state.weights
        values = self._optimizer.settings.evaluate(device.read) | scheduled
        h = SimpleNamespace(**values, step=ops.cast(self._updates() + 1, working_dtype()))
        blocks, kept = [], []
        for block, gradient in zip(self._blocks, gradients, strict=True):
            if block.overwritten:
                device.write(weights[block.indices[0]], gradient)
            else:
                blocks.append(block)
                kept.append(gradient)
        kept = self._clip(
            blocks, kept if self._divisor == 1 else [g / self._divisor for g in kept], h
        )
        slots = [{name: device.read(v) for name, v in block.slots.items()} for block in blocks]
        self._prepare(h, kept, slots)

        in_dtype = {dtype: self._cast_all(h, dtype) for dtype in {block.dtype for block in blocks}}
        packed_weights, results = iter(packs), []
        for block, gradient, old in zip(blocks, kept, slots, strict=True):
            move = functools.partial(self._move, block, in_dtype[block.dtype])
            first, variables = weights[block.indices[0]], list(block.slots.values())
            if block.is_packed:
                weight, *new = move(gradient, next(packed_weights), *old.values())
                results.append(device.cast(weight, keras.backend.standardize_dtype(first.dtype)))
                for variable, value, before in zip(variables, new, old.values(), strict=True):
                    device.write(variable, self._only_where_given(block, value, before))
            elif not any(block is self._blocks[place] for place in self._apart):
                device.rewrite([first, *variables], move, gradient)
        return results, vars(h) if self._apart else {}

    def _apply_rule_apart(
        self, like: Block, variables: list[Any], gradient: Tensor, values: dict[str, Tensor]
    ) -> None:
        h = self._cast_all(SimpleNamespace(**values), like.dtype)
        self.device.rewrite(variables, functools.partial(self._move, like, h), gradient)

    def _move(
        self, block: Block, h: Any, gradient: Tensor, weight: Tensor, *slots: Tensor
    ) -> list[Tensor]:
        weight = self.device.cast(weight, block.dtype)
        if block.decays and "weight_decay" in self._optimizer.settings:
            rate = h.learning_rate if self._optimizer.scale_weight_decay else 1
            weight = weight - weight * (h.weight_decay * rate)
        elif self.device.uses_xla:
            # XLA's CPU kernel for a lone addition is slower than for one with a product in it.
            weight = weight * (1 + 0 * h.learning_rate)
        named = dict(zip(block.slots, slots, strict=True))
        weight, new = self._optimizer.rule(weight, gradient, named, h)
        return [weight, *(new[name] for name in block.slots)]

    def _cast_all(self, h: SimpleNamespace, dtype: str) -> SimpleNamespace:
        if dtype == working_dtype():
            return h
        return SimpleNamespace(**keras.tree.map_structure(lambda x: ops.cast(x, dtype), vars(h)))

    def _prepare(self, h: Any, gradients: list[Tensor], slots: list[dict[str, Tensor]]) -> None:
        variables = self._state.statistics
        statistics = {name: self.device.read(variable) for name, variable in variables.items()}
        for name, value in self._optimizer.observe(statistics, gradients, slots, h).items():
            self.device.write(variables[name], value)
        self._optimizer.prepare(h)

    def _clip(self, blocks: list[Block], gradients: list[Tensor], h: Any) -> list[Tensor]:
        cast, settings = self.device.cast, self._optimizer.settings
        pairs = list(zip(blocks, gradients, strict=True))
        if "clipvalue" in settings:
            limits = [cast(h.clipvalue, block.dtype) for block in blocks]
            return [ops.clip(g, -limit, limit) for g, limit in zip(gradients, limits, strict=True)]
        if "global_clipnorm" in settings and pairs:
            squares = sum(cast(ops.sum(g * g), working_dtype()) for g in gradients)
            scale = _shrinkage(squares, h.global_clipnorm)
            return [g * cast(scale, block.dtype) for block, g in pairs]
        if "clipnorm" in settings:
            return [self._clip_each(block, g, cast(h.clipnorm, block.dtype)) for block, g in pairs]
        return gradients

    def _clip_each(self, block: Block, gradient: Tensor, limit: Tensor) -> Tensor:
        parts = self.device.split(gradient, block.shapes) if block.is_packed else [gradient]
        clipped = [part * _shrinkage(ops.sum(part * part), limit) for part in parts]
        return self.device.join(clipped) if block.is_packed else clipped[0]

    def _only_where_given(self, block: Block, new: Tensor, old: Tensor) -> Tensor:
        """A weight that has no gradient keeps its part of a packed slot."""
        given = [index in self._place for index in block.indices]
        if all(given):
            return new
        return ops.where(np.repeat(given, list(map(math.prod, block.shapes))), new, old)

    def finish(self, scheduled: dict[str, Tensor]) -> None:
        if self._state.averages:
            self._average(scheduled)
        self.device.write(self._optimizer.clock.calls, self._calls() + 1)

    def _average_weights(self, scheduled: dict[str, Tensor]) -> None:
        device, frequency = self.device, self._optimizer.ema_overwrite_frequency
        values = self._optimizer.settings.evaluate(device.read, "ema_momentum") | scheduled
        keep = values["ema_momentum"] * ops.cast(self._updates() > 0, working_dtype())
        overwrite = frequency and ops.equal((self._updates() + 1) % frequency, 0)
        for weight, average in zip(self._state.weights, self._state.averages, strict=True):
            if average is not None:
                cast = functools.partial(device.cast, dtype=working_dtype(weight.dtype))
                now = cast(device.read(weight))
                mean = now + cast(keep) * (cast(device.read(average)) - now)
                device.write(average, mean)
                if frequency:
                    device.write(weight, ops.where(overwrite, mean, now))

    def _calls(self) -> Tensor:
        return self.device.read(self._optimizer.clock.calls)

    def _updates(self) -> Tensor:
        return self._calls() // self._accumulation if self._accumulation else self._calls()


def _shrinkage(squared_norm: Tensor, limit: Tensor) -> Tensor:
    norm = ops.sqrt(squared_norm)
    return ops.where(norm <= limit, ops.ones_like(norm), limit / norm)
