"""The grid, which keras-tuner's own oracle cannot resume or take conditions in."""

from collections.abc import Iterator
from typing import Any

import keras_tuner
from keras_tuner.engine.trial import TrialStatus

from tuning.oracles import internals


class GridOracle(keras_tuner.Oracle):
    """Every combination of the active hyperparameters, in the order they were declared.

    Args:
        sample: Draw at random, and sweep only what the draws leave over.
    """

    def __init__(self, *arguments: Any, sample: bool = False, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.sample = sample
        self._swept_space = -1
        self._remaining: Iterator[dict[str, Any]] = iter(())

    def populate_space(self, trial_id: str) -> dict[str, Any]:
        values = internals.random_values(self) if self.sample else None
        if values is None:
            if self._swept_space != len(self.hyperparameters.space):
                self._sweep_anew()
            values = next(
                (each for each in self._remaining if not internals.was_tried(self, each)), None
            )
        if values is not None:
            return {"status": TrialStatus.RUNNING, "values": values}
        # A running trial may yet declare another hyperparameter.
        return {"status": TrialStatus.IDLE if self.ongoing_trials else TrialStatus.STOPPED}

    def _sweep_anew(self) -> None:
        space = list(self.hyperparameters.space)
        self._swept_space = len(space)
        self._remaining = _combinations(space, {})
        # Earlier trials stand for the defaults of the hyperparameters that they did not know.
        for trial in self.trials.values():
            internals.mark_tried(self, completed(space, trial.hyperparameters.values))


def completed(space: list[Any], values: dict[str, Any]) -> dict[str, Any]:
    """The active hyperparameters, with these values or else their defaults."""
    return next(_combinations(space, {}, {name: [value] for name, value in values.items()}))


def _combinations(
    space: list[Any], values: dict[str, Any], fixed: dict[str, list[Any]] | None = None
) -> Iterator[dict[str, Any]]:
    if not space:
        yield values
        return
    first, *rest = space
    if first.name in values or not all(each.is_active(values) for each in first.conditions):
        yield from _combinations(rest, values, fixed)
        return
    # The default comes first, as in keras-tuner: a trial that declares it late runs with it.
    for value in (fixed or {}).get(first.name) or dict.fromkeys([first.default, *first.values]):
        yield from _combinations(rest, values | {first.name: value}, fixed)
