"""What an update rule says, and what it may count on."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias, TypeVar

import keras
import numpy as np
from keras import ops

from keras_demon.tensors import Shape, Tensor, Variable

T = TypeVar("T")
Slots: TypeAlias = dict[str, Tensor]

_NO_PART_OF_THE_EQUATIONS = ("__init__", "get_config")


class Slot(NamedTuple):
    """A tensor that a rule keeps for each weight.

    Attributes:
        initial: A number, an array, or a function of the weight as it is at its first step.
        shape: A function of the weight's shape. None is the weight's own.
    """

    initial: float | np.ndarray | Callable[[Tensor], Tensor] = 0.0
    shape: Callable[[Shape], Shape] | None = None


class Values(SimpleNamespace):
    """This step's hyperparameters, as scalar tensors, and whatever `prepare` added."""

    learning_rate: Tensor
    step: Tensor  # The update's number, from 1, as a float.

    def every(
        self,
        period: int,
        compute: Callable[[], T],
        otherwise: T,
        first: Callable[[], T] | None = None,
    ) -> T:
        """`compute()` at every `period`th update. Unless the rule is element-wise, only then.

        With `first`, the first update gives `first()`, and the periods count from there.
        """
        if first is None:
            return self._choose(self._updates % period == period - 1, compute, lambda: otherwise)
        either = functools.partial(self._choose, self._updates == 0, first, compute)
        return self._choose(self._updates % period == 0, either, lambda: otherwise)

    def _choose(self, condition: Tensor, then: Callable[[], T], other: Callable[[], T]) -> T:
        return keras.tree.map_structure(lambda *pair: ops.where(condition, *pair), then(), other())


class Rule:
    """The equations for one weight, in `keras.ops`. They may be traced once and never run again.

    Attributes:
        elementwise: Each element of the results depends on the same element of the inputs alone.
            Only then may weights be packed, cut into chunks or updated row by row. A subclass
            that overrides a method does not inherit the claim.
        owns_weight_decay: `rule` applies the decay, and gets the weight undecayed. It finds
            `h.weight_decay`, and `h.shrinkage`, the share of the weight that would have gone.
            Both are 0 for an excluded weight.
        skips_idle_rows: A row whose gradient is all zero keeps its weights and slots.
        stacks: `rule` also takes several weights, stacked along a new first axis. Equal rules
            must then serve weights of one shape.
        decomposes: It calls QR or the like, which TensorFlow's XLA takes seconds to compile.
    """

    elementwise: bool = False
    owns_weight_decay: bool = False
    skips_idle_rows: bool = False
    stacks: bool = False
    decomposes: bool = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        claimant = next(base for base in cls.mro() if "elementwise" in vars(base))
        methods = inspect.getmembers(claimant, inspect.isfunction)
        if any(getattr(cls, n) is not m for n, m in methods if n not in _NO_PART_OF_THE_EQUATIONS):
            cls.elementwise = False

    def slots(self) -> Mapping[str, Slot | float]:
        """What it keeps for each weight, by name. A number is the initial value."""
        return {}

    def rule(self, w: Tensor, g: Tensor, slots: Slots, h: Values) -> tuple[Tensor, Slots]:
        """The new weight and slots."""
        raise NotImplementedError

    def evaluation_weight(self, w: Tensor, slots: Slots, h: Values) -> Tensor:
        """The weight to validate, predict and finish with, where that is not the one it trains."""
        return w

    def rests(self) -> bool:
        """Whether `rule` changes nothing where the gradient is 0, so that it can skip such rows."""
        return False

    def is_linear(self) -> bool:
        """Whether `rule` has no slots, and only adds a multiple of the gradient to the weight."""
        return False


class ModelRule(Rule):
    """What an optimizer defines: a rule, and what it needs of the model as a whole."""

    def rule_for(self, weight: Variable) -> Rule:
        """The rule that updates `weight`. It must be hashable; equal ones share a program."""
        return self

    def rules_for(self, weights: Sequence[Variable]) -> list[Rule]:
        """In place of `rule_for`, where a weight's rule depends on the other weights."""
        return list(map(self.rule_for, weights))

    def prepare(self, h: Values) -> None:
        """Add to `h` any scalars that `rule` would otherwise work out for every weight."""

    def statistics(self) -> dict[str, Any]:
        """The name and initial value of each array that it keeps for the whole model."""
        return {}

    def observe(self, old: Slots, gradients: list[Tensor], slots: list[Slots], h: Values) -> Slots:
        """The new statistics, from all gradients, before any weight moves. It may change `h`."""
        return {}


def slots_of(rule: Rule) -> dict[str, Slot]:
    return {name: x if isinstance(x, Slot) else Slot(x) for name, x in rule.slots().items()}


def observes(rule: ModelRule) -> bool:
    return type(rule).observe is not ModelRule.observe


def has_evaluation_weight(rule: Rule) -> bool:
    return getattr(rule.evaluation_weight, "__func__", None) is not Rule.evaluation_weight


def rests(rule: Rule) -> bool:
    """A subclass that brings its own equations does not inherit what was said of others."""
    author = next(cls for cls in type(rule).mro() if "rule" in vars(cls))
    return "rests" in vars(author) and rule.rests()
