"""One call of `apply`: accumulate, sum over replicas, clip, decay, apply the rule, average."""

import functools
import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from keras import ops

from keras_demon.backends.base import Device, Job, Replicas, Slices
from keras_demon.tensors import Tensor, working_dtype
from keras_demon.update.block_rule import BlockRule
from keras_demon.update.clipping import Clipping
from keras_demon.update.sparse import SparseUpdate
from keras_demon.update.state import Block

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
            summed[:] = self._each(_DeviceStep.settle, self._replicas.sum(own))
            if self._replicas.count == 1:
                update()
            else:  # Keras's loss scaler sees only the first replica's overflow.
                with first.device.scope():
                    finite = first.is_finite(summed[0])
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
        self._clipping = Clipping(optimizer, device)
        self._place = {index: place for place, index in enumerate(indices)}
        self._blocks = [b for b in self._state.blocks if any(i in self._place for i in b.indices)]
        moved = (block for block in self._blocks if not block.overwritten)
        self._rules = {block.kind: BlockRule(optimizer, block, device) for block in moved}
        self._evaluate = device.formula(self._evaluate_settings, self._setting_variables())
        self.accumulate = device.compile(self._accumulate)
        self._finite = device.compile(self._all_finite)
        self._apply_rule = device.compile(self._apply_rule_to_blocks)
        self._average = device.compile(self._average_weights)
        self._apart = self._choose_blocks_apart() if device.uses_xla else {}
        self._sparse: dict[int, SparseUpdate] = {}

    def _choose_blocks_apart(self) -> dict[int, Callable[..., None]]:
        """A large weight gets a program of its own, in which its passes follow one another while
        it is still in the cache. Not if its gradient is rescaled, which would add two passes."""
        programs = {
            kind: self.device.compile(functools.partial(self._apply_rule_apart, rule))
            for kind, rule in self._rules.items()
        }
        return {
            place: programs[block.kind]
            for place, block in enumerate(self._blocks)
            if math.prod(block.shape) >= APART_FROM
            and not (block.is_packed or block.overwritten or self._clipping.changes_gradients)
        }

    def gather(self, gradients: list[Tensor]) -> list[Tensor]:
        device, places = self.device, self._place

        def of_block(block: Block) -> Tensor:
            dtype = block.dtype
            parts = [
                device.cast(gradients[places[index]], dtype)
                if index in places
                else ops.zeros(self._state.shapes[index], dtype)
                for index in block.indices
            ]
            if block.is_packed:
                return device.join(list(map(device.dense, parts, block.shapes)))
            return parts[0]

        return list(map(of_block, self._blocks))

    def densify(self, gradients: list[Tensor]) -> list[Tensor]:
        return [self.device.dense(g, b.shape) for g, b in zip(gradients, self._blocks, strict=True)]

    def settle(self, gradients: list[Tensor]) -> list[Tensor | Slices]:
        """Each gradient as a dense tensor, or as the slices that `update` will work from."""
        if self._optimizer.observes:
            return self.densify(gradients)
        return [
            self.device.slices(gradient) or self.device.dense(gradient, block.shape)
            for block, gradient in zip(self._blocks, gradients, strict=True)
        ]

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

    def is_finite(self, gradients: list[Tensor | Slices]) -> Tensor:
        pad = self.device.pad
        return self._finite([pad(g).values if isinstance(g, Slices) else g for g in gradients])

    def update(self, gradients: list[Tensor | Slices], scheduled: dict[str, Tensor]) -> None:
        device, weights = self.device, self._state.weights
        sparse = {place: g for place, g in enumerate(gradients) if isinstance(g, Slices)}
        for place in sparse.keys() - self._sparse.keys():
            block = self._blocks[place]
            self._sparse[place] = SparseUpdate(self._optimizer, block, device, self._clipping)
        measured = sparse if self._clipping.is_global else {}
        norms = [self._sparse[place].squared_norm(slices) for place, slices in measured.items()]
        dense = [None if place in sparse else g for place, g in enumerate(gradients)]

        # Packing stays outside the compiled rule: there it would make XLA compile for seconds.
        packs = [block for block in self._blocks if block.is_packed]
        before = [device.join([device.read(weights[i]) for i in pack.indices]) for pack in packs]
        after, values = self._apply_rule(dense, norms, before, scheduled)
        for place, slices in sparse.items():
            self._sparse[place](slices, values)
        for place, program in self._apart.items():
            if place not in sparse:
                variables = self._state.variables_of(self._blocks[place])
                program(list(map(device.own, variables)), gradients[place], values)
        for pack, flat in zip(packs, after, strict=True):
            parts = zip(pack.indices, device.split(flat, pack.shapes), strict=True)
            device.write_all([(weights[i], part) for i, part in parts if i in self._place])

    def _apply_rule_to_blocks(
        self,
        gradients: list[Tensor | None],
        other_norms: list[Tensor],
        packs: list[Tensor],
        scheduled: dict[str, Tensor],
    ) -> tuple[list[Tensor], dict[str, Tensor]]:
        """Returns the new packed weights, and this step's values if any blocks are left over."""
        device, clipping = self.device, self._clipping
        h, kept = SimpleNamespace(**self._evaluate(), **scheduled), {}
        for place, (block, gradient) in enumerate(zip(self._blocks, gradients, strict=True)):
            if block.overwritten:
                device.write(self._state.weights[block.indices[0]], gradient)
            elif gradient is not None:
                kept[place] = gradient
        if clipping.is_global and (kept or other_norms):
            clipping.measure([*map(clipping.squared_norm, kept.values()), *other_norms], h)
        if clipping.changes_gradients:
            kept = {place: clipping.apply(self._blocks[place], g, h) for place, g in kept.items()}
        self._prepare(h, kept)

        in_kind = {kind: rule.hyperparameters(vars(h)) for kind, rule in self._rules.items()}
        jobs: dict[tuple[str, bool], list[Job]] = {kind: [] for kind in self._rules}
        results: list[Tensor] = []
        for place, gradient in kept.items():
            block = self._blocks[place]
            if block.is_packed:
                weight = packs[len(results)]
                results.append(self._move_pack(block, in_kind[block.kind], gradient, weight))
            elif place not in self._apart:
                jobs[block.kind].append((gradient, self._state.variables_of(block)))
        for kind, rule in self._rules.items():
            device.rewrite(rule, in_kind[kind], jobs[kind])
        left_over = self._apart or any(gradient is None for gradient in gradients)
        return results, vars(h) if left_over else {}

    def _apply_rule_apart(
        self, rule: BlockRule, variables: list[Any], gradient: Tensor, values: dict[str, Tensor]
    ) -> None:
        self.device.rewrite(rule, rule.hyperparameters(values), [(gradient, variables)])

    def _move_pack(self, block: Block, h: Any, gradient: Tensor, weight: Tensor) -> Tensor:
        old = list(map(self.device.read, block.slots.values()))
        weight, *new = self._rules[block.kind](h, gradient, weight, *old)
        new = [self._only_where_given(block, *pair) for pair in zip(new, old, strict=True)]
        self.device.write_all(list(zip(block.slots.values(), new, strict=True)))
        return self.device.cast(weight, block.weight_dtype)

    def _setting_variables(self) -> list[Any]:
        clock, settings = self._optimizer.clock, self._optimizer.settings
        numbers = [s.variable for _, s in settings.items() if s.variable is not None]
        return [clock.calls, clock.start, clock.horizon, *numbers]

    def _evaluate_settings(self) -> dict[str, Any]:
        step = ops.cast(self._updates() + 1, working_dtype())
        return self._optimizer.settings.evaluate(self.device.read) | {"step": step}

    def _prepare(self, h: Any, gradients: dict[int, Tensor]) -> None:
        read, variables = self.device.read, self._state.statistics
        if self._optimizer.observes:
            old = {name: read(variable) for name, variable in variables.items()}
            blocks = (self._blocks[place] for place in gradients)
            slots = [{name: read(v) for name, v in block.slots.items()} for block in blocks]
            new = self._optimizer.observe(old, list(gradients.values()), slots, h)
            for name, value in new.items():
                self.device.write(variables[name], value)
        self._optimizer.prepare(h)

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
