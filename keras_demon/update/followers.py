"""Lookahead and SWA, which follow any rule."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from keras import ops

from keras_demon.checks import UNIT, check_count
from keras_demon.rule import ModelRule, Rule, Slot, Slots, Values
from keras_demon.tensors import Tensor

_LOOKAHEAD = {"sync_period": 6, "slow_step_size": 0.5}
_SLOTS = ("slow_weight", "mean_weight")
_SWA = {"start_averaging": 0, "average_period": 10}


class Followers(NamedTuple):
    """A period of 0 is off."""

    sync_period: int = 0
    slow_step_size: float = 0.0
    start_averaging: int = 0
    average_period: int = 0

    def changed(self, **arguments: Any) -> "Followers":
        """Either argument of a pair turns it on, with tensorflow-addons' default for the other."""
        given = {name: value for name, value in arguments.items() if value is not None}
        for pair in (_LOOKAHEAD, _SWA):
            given = pair | given if pair.keys() & given else given
        for name, value in given.items():
            least = int(name != "start_averaging")
            is_share = name == "slow_step_size"
            given[name] = UNIT.check(name, value) if is_share else check_count(name, value, least)
        return self._replace(**given)

    def get_config(self) -> dict[str, Any]:
        names = [*_LOOKAHEAD] * bool(self.sync_period) + [*_SWA] * bool(self.average_period)
        return {name: getattr(self, name) for name in names}

    def around(self, rule: Rule) -> Rule:
        return Followed(rule, self) if any(self) else rule


@dataclass(frozen=True, repr=False)
class Followed(Rule):
    """A rule, and `after` it what the followers do to every row."""

    inner: Rule
    options: Followers

    def __post_init__(self) -> None:
        vars(self)["elementwise"] = self.inner.elementwise and not self.inner.skips_idle_rows
        vars(self)["owns_weight_decay"] = self.inner.owns_weight_decay
        vars(self)["stacks"], vars(self)["decomposes"] = self.inner.stacks, self.inner.decomposes
        if not self.options.average_period:
            vars(self)["evaluation_weight"] = self.inner.evaluation_weight

    def __repr__(self) -> str:
        inner = type(self.inner).__name__ if isinstance(self.inner, ModelRule) else self.inner
        return f"Followed({inner}, {self.options})"

    def slots(self) -> Mapping[str, Slot | float]:
        periods = zip(_SLOTS, (self.options.sync_period, self.options.average_period), strict=True)
        return {**self.inner.slots(), **{name: Slot(_itself) for name, on in periods if on}}

    def rule(self, w: Tensor, g: Tensor, slots: Slots, h: Values) -> tuple[Tensor, Slots]:
        own = {name: x for name, x in slots.items() if name in _SLOTS}
        w, new = self.inner.rule(w, g, {name: x for name, x in slots.items() if name not in own}, h)
        return w, new | own

    def after(self, w: Tensor, slots: Slots, h: Values) -> tuple[Tensor, Slots]:
        period, slow_step, start, snapshot_period = self.options
        if period:
            due = ops.equal(h._updates % period, period - 1)
            slow = slots["slow_weight"]
            w = ops.where(due, slow + slow_step * (w - slow), w)
            slots = slots | {"slow_weight": ops.where(due, w, slow)}
        if snapshot_period:
            since, mean = ops.maximum(h._updates - start, 0), slots["mean_weight"]
            share = 1 / (ops.cast(since // snapshot_period, h.step.dtype) + 1)
            share = ops.where(ops.equal(since % snapshot_period, 0), share, 0 * share)
            now = self.inner.evaluation_weight(w, slots, h)
            slots = slots | {"mean_weight": mean + share * (now - mean)}
        return w, slots

    def evaluation_weight(self, w: Tensor, slots: Slots, h: Values) -> Tensor:
        return slots["mean_weight"]


def _itself(w: Tensor) -> Tensor:
    return w
