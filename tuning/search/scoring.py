"""A `Tuner`'s scores: each run's last epoch, averaged over a trial's seeds."""

import math
import statistics
from typing import Any

import keras_tuner

import keras_demon
from keras_demon.hyperparameters import is_foreign
from tuning import results
from tuning.errors import unknown
from tuning.loop import History
from tuning.loop.devices import environment
from tuning.oracles.journal import Bookkeeping
from tuning.settings import optimizers


def describe_optimizer(optimizer: Any) -> dict[str, Any]:
    """Empty unless it is ours, and holds no function, which a result would store as code."""
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    if not isinstance(optimizer, keras_demon.Optimizer):
        return {}
    foreign = any(is_foreign(setting.source) for _, setting in optimizer.settings.items())
    return {} if foreign else optimizers.describe(optimizer)


def add_schedules(history: History, optimizer: Any, epochs: int) -> None:
    """Add the rate and momentum at each epoch's last step. No callback may have changed them."""
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    done, total = len(history.curves.get("loss", ())), optimizer.total_steps or epochs
    preview = optimizer.preview(total)
    for epoch in range(1, min(done, epochs) + 1):
        used = optimizers.rate_and_momentum(optimizer, preview, epoch * total // epochs - 1)
        history.add_epoch(epoch, used)


def record(
    objective: keras_tuner.Objective,
    settings: dict[str, Any],
    seed: int,
    history: History,
    inputs: str,
    optimizer: dict[str, Any],
) -> results.Run:
    curves = dict(history.curves)
    last = {name: curve[-1] for name, curve in curves.items()}
    if not history.diverged and not objective.has_value(last):
        raise unknown("objective", objective.name, last)
    score = math.nan if history.diverged else float(objective.get_value(last))
    # The names that a report looks for.
    curves["validation"] = curves.get(objective.name, [])
    curves["train"] = curves.get(objective.name.removeprefix("val_"), [])
    return results.Run(
        status=results.COMPLETED if math.isfinite(score) else results.DIVERGED,
        validation=score,
        test=None,
        metric=objective.name,
        maximize=objective.direction == "max",
        settings=settings,
        seed=seed,
        curves={name: list(curve) for name, curve in curves.items()},
        steps=history.step,
        seconds=round(history.seconds, 3),
        holdout=True,
        optimizer=optimizer,
        inputs=inputs,
        environment=environment(),
    )


def mean_metrics(oracle: Bookkeeping, runs: list[results.Run]) -> dict[str, float]:
    """What the oracle is told of a trial. If any seed diverged, its score is the worst there is."""
    objective, score = oracle.objective, results.Configuration(runs).mean("validation")
    if score is None:
        parts = getattr(objective, "name_to_direction", {})
        return dict.fromkeys([*parts, objective.name], oracle.worst_score)
    last = [{k: c[-1] for k, c in run.curves.items() if c and c[-1] is not None} for run in runs]
    names = set(last[0]).intersection(*last) - {"train", "validation"}
    means = {name: statistics.fmean(each[name] for each in last) for name in sorted(names)}
    return means | {objective.name: score}
