"""One call of `apply`: accumulate, sum over replicas, clip, decay, apply the rule, average."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

from keras import ops

from keras_demon.backends.base import Device, F, Replicas, Scalars, Slices, both, select
from keras_demon.rule import Values, observes
from keras_demon.tensors import Tensor
from keras_demon.update.averages import averaging_values
from keras_demon.update.clipping import Clipping
from keras_demon.update.plan import GO, Plan
from keras_demon.update.site import ByBlock, SiteUpdate


class Step:
    """Updates the weights with the given indices on every local replica, in lockstep."""

    def __init__(self, plan: Plan, indices: Sequence[int], replicas: Replicas) -> None:
        self._replicas, self._home = replicas, plan.home
        self._accumulates = bool(plan.options.gradient_accumulation_steps)
        self._copies = [_ReplicaStep(plan, indices, device) for device in replicas.devices]
        self._has_large_weights = any(block.is_large for block in plan.state.blocks)
        if replicas.count > 1 and any(block.overwritten for block in plan.state.blocks):
            raise ValueError("float8 training on several tf.distribute replicas is not supported.")

    def __call__(self, gradients: list[list[Tensor]], given: Scalars) -> None:
        if self._accumulates:
            self._each(lambda copy, own: copy.accumulate(own, given.get(GO)), gradients)
            self._update_if_due(given)
        else:
            given = self._update(self._each(_ReplicaStep.gather, gradients), given)
        self._each(lambda copy: copy.finish(given))

    def _update_if_due(self, given: Scalars) -> None:
        """On a GPU the step's only branch. It spares all other calls the sum and the update."""

        def update() -> None:
            self._update(self._each(_ReplicaStep.take_accumulated), _without_go(given))

        first = self._copies[0]
        with first.device.scope(self._home):
            due = both(given.get(GO), first.ends_window())
        first.device.choose(due, update, lambda: None)

    def _update(self, gradients: list[ByBlock], given: Scalars) -> Scalars:
        if self._replicas.count > 1:
            if not self._replicas.sums_slices:
                gradients = self._each(_ReplicaStep.densify, gradients)
            sums = self._replicas.sum([list(own.values()) for own in gradients])
            gradients = [dict(zip(gradients[0], own, strict=True)) for own in sums]
        gradients = self._each(_ReplicaStep.settle, gradients)
        if self._replicas.count > 1:
            first = self._copies[0]
            with first.device.scope(self._home):
                given = given | {GO: both(given.get(GO), first.is_finite(gradients[0]))}

        def update(values: Scalars) -> None:
            self._each(lambda copy, own: copy.update(own, values), gradients)

        device = self._copies[0].device
        if GO in given and self._has_large_weights and device.is_cpu:
            # There a branch makes nothing wait, and XLA would copy each slot in order to select.
            device.choose(given[GO], lambda: update(_without_go(given)), lambda: None)
        else:
            update(given)
        return given

    def _each(self, action: Callable[..., Any], *arguments: list[Any]) -> list[Any]:
        results = []
        for copy, *own in zip(self._copies, *arguments, strict=True):
            with copy.device.scope(self._home):
                results.append(action(copy, *own))
        return results


class _ReplicaStep:
    """One replica's share of a step. After `gather`, gradients come one per block.

    A program can reach the variables of one site only. So it is all one program if the weights
    are where the clock is, and otherwise each stage is one, at each site.
    """

    def __init__(self, plan: Plan, indices: Sequence[int], device: Device) -> None:
        self.device, self._plan, self._clock = device, plan, plan.hyperparameters.clock
        self._clipping, self._observes = Clipping(plan, device), observes(plan.rule)
        self._indices, by_site = indices, defaultdict(list)
        for block in plan.state.blocks:
            by_site[block.kind.site].append(block)
        self._sites = [SiteUpdate(plan, blocks, indices, device) for blocks in by_site.values()]
        self._is_spread = any(site != plan.home for site in by_site)
        self._stages: dict[Callable[..., Any], Callable[..., Any]] = {}
        self._evaluate = device.formula(plan.hyperparameters.evaluate)
        self._count = device.formula(self._next_count)
        self._is_due = device.formula(self._clock.ends_window)
        self._finite = device.compile(self._all_finite)
        self._accumulate = self._whole(self._accumulate_dense)
        self._move = self._whole(self._move_dense)
        self._average = self._whole(self._average_weights)

    def _whole(self, function: F) -> F:
        return function if self._is_spread else self.device.compile(function)

    def _stage(self, where: SiteUpdate | None, function: F) -> F:
        """A part of what `_whole` was given, to run at a site, or else at home."""
        if not self._is_spread:
            return function
        if function not in self._stages:
            self._stages[function] = self.device.compile(function)
        return self._at(where, cast(F, self._stages[function]))

    def _at(self, where: SiteUpdate | None, function: F) -> F:
        if not self._is_spread:
            return function
        site = self._plan.home if where is None else where.site

        def call(*arguments: Any) -> Any:
            with self.device.scope(site):
                return function(*self.device.bring(arguments, site))

        return cast(F, call)

    # Gradients.

    def gather(self, gradients: list[Tensor]) -> ByBlock:
        by_weight = dict(zip(self._indices, gradients, strict=True))
        if not self._is_spread:
            return self._sites[0].gather(by_weight)
        return _merged(
            self._at(site, site.gather)({index: by_weight[index] for index in site.given})
            for site in self._sites
        )

    def settle(self, gradients: ByBlock, keep_slices: bool = True) -> ByBlock:
        settled: ByBlock = {}
        for site in self._sites:
            with self.device.scope(site.site):
                settled |= site.settle(gradients, keep_slices and not self._observes)
        return settled

    def densify(self, gradients: ByBlock) -> ByBlock:
        return self.settle(gradients, keep_slices=False)

    def accumulate(self, gradients: list[Tensor], go: Tensor | None) -> None:
        self._accumulate(self.densify(self.gather(gradients)), go)

    def _accumulate_dense(self, gradients: ByBlock, go: Tensor | None) -> None:
        for site in self._sites:
            self._stage(site, site.accumulate)(_share(site, gradients), go)

    def ends_window(self) -> Tensor:
        return self._is_due(self.device.peek(self._clock.calls))

    def take_accumulated(self) -> ByBlock:
        return _merged(self._at(site, site.take_accumulated)() for site in self._sites)

    def is_finite(self, gradients: ByBlock) -> Tensor:
        pad, parts = self.device.pad, gradients.values()
        return self._finite([pad(g).values if isinstance(g, Slices) else g for g in parts])

    def _all_finite(self, gradients: list[Tensor]) -> Tensor:
        return ops.isfinite(sum(ops.cast(ops.sum(g * 0), "float32") for g in gradients))

    # Weights.

    def update(self, gradients: ByBlock, given: Scalars) -> None:
        dense, packs, norms = [], [], []
        for site in self._sites:
            own = _share(site, gradients)
            dense.append({key: g for key, g in own.items() if not isinstance(g, Slices)})
            packs.append(self._at(site, site.join_packs)())
            for key in sorted(own.keys() - dense[-1].keys()) if self._clipping.is_global else ():
                norms.append(self._at(site, site.sparse(key).squared_norm)(own[key]))
        moved = self._move(dense, packs, norms, given)
        for site, (after, values) in zip(self._sites, moved, strict=True):
            if values:
                self._at(site, site.move_the_rest)(_share(site, gradients), values)
            self._at(site, site.split_packs)(after)

    def _move_dense(
        self, dense: list[ByBlock], packs: list[ByBlock], norms: list[Tensor], given: Scalars
    ) -> list[tuple[ByBlock, dict[int, Scalars]]]:
        sites, stage = self._sites, self._stage
        if self._clipping.is_global:
            own = (stage(s, s.squared_norms)(x) for s, x in zip(sites, dense, strict=True))
            norms = [*itertools.chain(*own), *norms]
        values, multipliers = stage(None, self._values)(norms, given)
        if self._clipping.changes_gradients:
            dense = [stage(s, s.clip)(x, values) for s, x in zip(sites, dense, strict=True)]
        if self._observes:
            slots = _merged(stage(s, s.read_slots)(x) for s, x in zip(sites, packs, strict=True))
            values = stage(None, self._observe)(_merged(dense), slots, values)
        return [
            stage(site, site.move)(own, pack, values, multipliers)
            for site, own, pack in zip(sites, dense, packs, strict=True)
        ]

    def _values(self, squared_norms: list[Tensor], given: Scalars) -> tuple[Scalars, Any]:
        peek, multipliers = self.device.peek, self._plan.multipliers.variable
        values = self._evaluate(*self._plan.hyperparameters.inputs(peek)) | given
        if self._clipping.is_global:
            values |= self._clipping.measure(squared_norms, values)
        return values, None if multipliers is None else peek(multipliers)

    def _observe(self, gradients: ByBlock, slots: ByBlock, values: Scalars) -> Scalars:
        device, variables, keys = self.device, self._plan.state.statistics, sorted(slots)
        h, old = Values(**device.tensors(values)), {n: device.read(v) for n, v in variables.items()}
        new = self._plan.rule.observe(
            old, [gradients[k] for k in keys], [slots[k] for k in keys], h
        )
        device.write_all(
            [(variables[n], select(values.get(GO), x, old[n])) for n, x in new.items()]
        )
        return vars(h)

    def finish(self, given: Scalars) -> None:
        if self._plan.state.averages:
            self._average(given)
        calls = self._clock.calls
        self.device.poke(calls, self._count(self.device.peek(calls), given.get(GO)))

    def _next_count(self, calls: Tensor, go: Tensor | None) -> Tensor:
        return select(go, self._clock.after(calls), calls)

    def _average_weights(self, given: Scalars) -> None:
        values = self._stage(None, self._averaging_values)(given)
        for site in self._sites:
            self._stage(site, site.average)(values)

    def _averaging_values(self, given: Scalars) -> Scalars:
        return averaging_values(self._plan, self.device, given)


def _without_go(given: Scalars) -> Scalars:
    return {name: value for name, value in given.items() if name != GO}


def _share(site: SiteUpdate, by_block: ByBlock) -> ByBlock:
    return {key: by_block[key] for key in site.blocks}


def _merged(parts: Iterable[ByBlock]) -> ByBlock:
    return {key: value for part in parts for key, value in part.items()}
