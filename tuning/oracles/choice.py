"""The oracle that `Tuner`'s arguments ask for."""

from typing import Any

import keras_tuner

from tuning.errors import UsageError, unknown
from tuning.oracles import internals, stock
from tuning.oracles.climb import ClimbOracle
from tuning.oracles.grid import GridOracle

DEFAULT_OBJECTIVE = "val_loss"

_KINDS = {
    "grid": GridOracle,
    "random": keras_tuner.oracles.RandomSearchOracle,
    "bayesian": stock.BayesianOptimizationOracle,
    "hyperband": stock.HyperbandOracle,
    "climb": ClimbOracle,
}
# The arguments that keras-tuner's tuners hand on to their oracles. Some imply one.
_IMPLYING = {
    **dict.fromkeys(("max_epochs", "factor", "hyperband_iterations"), "hyperband"),
    **dict.fromkeys(("num_initial_points", "alpha", "beta"), "bayesian"),
    "rate": "climb",
}
KEYWORDS = (
    *("hyperparameters", "allow_new_entries", "tune_new_entries"),
    *("max_retries_per_trial", "max_consecutive_failed_trials", *_IMPLYING),
)
_REPLACEMENTS = {
    keras_tuner.oracles.GridSearchOracle: GridOracle,
    keras_tuner.oracles.BayesianOptimizationOracle: stock.BayesianOptimizationOracle,
    keras_tuner.oracles.HyperbandOracle: stock.HyperbandOracle,
}


def make(
    oracle: keras_tuner.Oracle | str | None,
    objective: Any,
    max_trials: int | None,
    seed: int,
    keywords: dict[str, Any],
) -> keras_tuner.Oracle:
    if max_trials is not None and max_trials < 1:
        raise UsageError(f"max_trials must be at least 1; got {max_trials}.")
    if isinstance(oracle, keras_tuner.Oracle):
        if keywords:
            raise UsageError(f"Give {', '.join(keywords)} to the oracle, since you pass one.")
        internals.set_objective(oracle, objective, DEFAULT_OBJECTIVE)
        made = _replace(oracle)
    else:
        implied = [name for name in keywords if name in _IMPLYING]
        name = oracle or (_IMPLYING[implied[0]] if implied else "grid")
        if name not in _KINDS:
            raise unknown("oracle (or pass a keras_tuner.Oracle)", name, _KINDS)
        if stray := [each for each in implied if _IMPLYING[each] != name]:
            raise UsageError(f"{stray[0]} is for the {_IMPLYING[stray[0]]} oracle, not for {name}.")
        if oracle is None and name == "grid":
            keywords = keywords | {"sample": max_trials is not None}
        # keras-tuner takes a seed of 0 for none.
        made = _KINDS[name](objective or DEFAULT_OBJECTIVE, seed=seed + 1, **keywords)
    made.max_trials = max_trials or made.max_trials
    return made


def _replace(oracle: keras_tuner.Oracle) -> keras_tuner.Oracle:
    """Ours for a stock oracle. They share their fields, so the user's still shows the trials."""
    if type(oracle) not in _REPLACEMENTS:
        return oracle
    ours = _REPLACEMENTS[type(oracle)]()
    for name, value in vars(ours).items():
        vars(oracle).setdefault(name, value)
    ours.__dict__ = vars(oracle)
    return ours
