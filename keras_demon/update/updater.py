"""Takes steps, and keeps the programs that it made for them."""

import functools
from collections.abc import Callable, Hashable

from keras import ops

from keras_demon.backends.base import Backend, Runner, Target, both
from keras_demon.tensors import Tensor, Variable
from keras_demon.update.plan import GO, Plan
from keras_demon.update.step import Step


class Updater:
    """There is a program for each set of weights that it is given gradients for.

    Args:
        plan: Gives the plan as it is now, for a new program.
        variables: Gives all of the optimizer's variables.
    """

    def __init__(
        self, plan: Callable[[], Plan], variables: Callable[[], list[Variable]], backend: Backend
    ) -> None:
        self._plan, self._variables, self._backend = plan, variables, backend
        self._programs: dict[Hashable, tuple[Plan, Runner]] = {}

    def step(
        self, gradients: dict[int, Tensor], go: Tensor | None, jit: bool | str, form: Hashable
    ) -> None:
        """`form` stands for all that is fixed in a program."""
        indices = tuple(gradients)
        plan, run = self._programs.get((indices, jit, form)) or self._programs.setdefault(
            (indices, jit, form), self._make(indices, jit)
        )
        given = plan.hyperparameters.foreign_values()
        run(list(gradients.values()), given if go is None else given | {GO: go})
        # Constraints are user code: they may read anything, so they stay outside the program.
        updated = map(plan.state.weights.__getitem__, indices)
        if constrained := [weight for weight in updated if weight.constraint is not None]:
            clock = plan.hyperparameters.clock
            if clock.window() > 1:
                go = both(go, ops.equal(ops.convert_to_tensor(clock.calls) % clock.window(), 0))
            self._backend.constrain(constrained, go)

    def _make(self, indices: tuple[int, ...], jit_compile: bool | str) -> tuple[Plan, Runner]:
        plan = self._plan()
        sites = {block.kind.site for block in plan.state.blocks}
        decomposes = any(block.kind.rule.decomposes for block in plan.state.blocks)
        weights, variables = plan.state.weights, self._variables()
        target = Target(weights, variables, sites, plan.home, jit_compile, decomposes)
        return plan, self._backend.runner(functools.partial(Step, plan, indices), target)
