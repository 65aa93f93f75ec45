"""Climbs to the best rate on short runs, confirms it at full length, and then tries other axes.

Every run is a complete decay: scores in mid-run favour small rates, and hide what a decay gains.
A climb is a pure function of the scores so far, so it resumes and spreads over workers for free.
"""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import keras_tuner
import numpy as np
from keras_tuner.engine.trial import TrialStatus

from tuning.errors import UsageError
from tuning.oracles import grid

SHARE = "tuner/share"  # Of the epochs, in a short trial.
SHORT = {SHARE: 0.25}

_FURTHEST, _FURTHEST_IF_FLAT = 16, 6  # Rungs from the start.
_FLAT = 0.01  # Scores this close say nothing of where the best rate lies.
_PATIENCE = 3  # Rungs below a wrecked run.
_MOST_VALUES = 5  # Tried on one axis.
_RATE = re.compile(r"(.*[/_])?(learning_?rate|lr)|rate", re.IGNORECASE)
# A short run has no time to overfit, so it cannot judge these.
_REGULARISER = re.compile("decay|drop|l1|l2|regul|smooth|augment|noise", re.IGNORECASE)

Point: TypeAlias = dict[str, Any]
Score: TypeAlias = Callable[[Sequence[Point]], list[float]]  # Lower is better.


class Pending(Exception):
    """The points whose scores a plan needs next."""

    def __init__(self, points: Sequence[Point]) -> None:
        self.points = list(points)


class PlanningOracle(keras_tuner.Oracle):
    """Hands out the points that `plan` is waiting for."""

    def plan(self, score: Score) -> Any:
        """`score` raises `Pending` until all that it is asked for has run."""
        raise NotImplementedError

    def complete(self, point: Point) -> Point:
        """With the default of each active hyperparameter that it lacks, and no inactive one."""
        own = {name: value for name, value in point.items() if name.startswith("tuner/")}
        return grid.completed(self.hyperparameters.space, point) | own

    def populate_space(self, trial_id: str) -> dict[str, Any]:
        def name(point: Point) -> str:
            return repr(sorted(self.complete(point).items()))

        trials = {name(trial.hyperparameters.values): trial for trial in self.trials.values()}
        sign = 1 if self.objective.direction == "min" else -1
        ended = {
            key: sign * trial.score if trial.status == TrialStatus.COMPLETED else math.inf
            for key, trial in trials.items()
            if trial.status in (TrialStatus.COMPLETED, TrialStatus.FAILED)
        }

        def score(points: Sequence[Point]) -> list[float]:
            if missing := [point for point in points if name(point) not in ended]:
                raise Pending(missing)
            return [ended[name(point)] for point in points]

        try:
            self.plan(score)
        except Pending as pending:
            for point in pending.points:
                if name(point) not in trials:
                    return {"status": TrialStatus.RUNNING, "values": self.complete(point)}
        return {"status": TrialStatus.IDLE if self.ongoing_trials else TrialStatus.STOPPED}


class Ladder(NamedTuple):
    """Rates in rising order. Rung 0 is the middle one, and it goes on past both ends."""

    rates: Sequence[float]

    def rate(self, rung: int) -> float:
        place = len(self.rates) // 2 + rung
        nearest = min(max(place, 0), len(self.rates) - 1)
        decades, half = divmod(place - nearest, 2)
        rate = self.rates[nearest]
        if half:  # To one digit, so that 1 and 3 take turns.
            rate = float(f"{rate * (10 / 3 if f'{rate:e}' >= '3' else 3):.1g}")
        return float(f"{rate * 10.0**decades:.12g}")


def climb_rate(score: Score, point: Point, name: str, ladder: Ladder) -> Point:
    """`point` with the best rate, which has then run at full length."""

    def at(rungs: Sequence[int], length: Point) -> list[float]:
        return score([point | {name: ladder.rate(rung)} | length for rung in rungs])

    best = _bracket(lambda rungs: at(rungs, SHORT))
    below, short, above = at([best - 1, best, best + 1], SHORT)
    (own,) = at([best], {})
    # A short run favours larger rates, so the long one's best is never above it.
    rung, goes_on = best, below <= above or own > short or math.isinf(own)
    while goes_on and rung > -_FURTHEST:
        rung -= 1
        (lower,) = at([rung], {})
        if lower < own or math.isinf(own):
            best, own = rung, lower
        # A long run that ends behind a short one was wrecked, and its neighbour may be by chance.
        goes_on = best - rung < (_PATIENCE if own > short else 1)
    return point | {name: ladder.rate(best)}


def _bracket(score: Callable[[Sequence[int]], list[float]]) -> int:
    """A rung with a worse one above it, and two below: among wrecked runs, one could be chance."""
    low, high = -1, 0
    while True:
        scores = np.array(score(range(low, high + 1)))
        best, finite = low + int(np.argmin(scores)), scores[np.isfinite(scores)]
        flat = len(finite) > 2 and np.ptp(finite) <= _FLAT * abs(finite).max()
        if best == high < _FURTHEST:
            high += 1
        elif flat and low > -_FURTHEST_IF_FLAT:
            low, high = low - 1, high + int(np.isfinite(scores[-1]))
        elif flat:
            return min((low + int(x) for x in np.flatnonzero(scores == scores.min())), key=abs)
        elif best - 2 < low and low > -_FURTHEST:
            low -= 1
        else:
            return best


class ClimbOracle(PlanningOracle):
    """Finds the rate, and then takes each other hyperparameter in turn, from its default.

    Args:
        rate: The name of the learning rate's hyperparameter, if it is none of the usual ones.
    """

    def __init__(self, *arguments: Any, rate: str | None = None, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.rate = rate

    def plan(self, score: Score) -> Point:
        if not any(map(self._is_rate, self.hyperparameters.space)):
            score([self.complete(SHORT)])  # It may be declared in `fit`.
        best = self._climb(score, self.complete({}))
        for axis in self.hyperparameters.space:  # A choice may bring more axes, which come later.
            if axis.name in best and not self._is_rate(axis):
                best = self._try_axis(score, best, axis)
        return best

    def _is_rate(self, axis: Any) -> bool:
        return axis.name == self.rate if self.rate else bool(_RATE.fullmatch(axis.name))

    def _rate_of(self, point: Point) -> Any:
        rates = [x for x in self.hyperparameters.space if x.name in point and self._is_rate(x)]
        rates = [x for x in rates if all(each.is_active(point) for each in x.conditions)]
        # `rate` alone may as well be dropout's.
        rates.sort(key=lambda axis: axis.name.lower() == "rate")
        if not rates or not isinstance(rates[0].default, float):
            raise UsageError(
                "The climb needs a hyperparameter for the learning rate. Call it learning_rate, "
                "give it floats, or pass its name to Tuner as `rate`."
            )
        return rates[0]

    def _climb(self, score: Score, point: Point) -> Point:
        axis = self._rate_of(point)
        return climb_rate(score, point, axis.name, Ladder(_rates(axis)))

    def _try_axis(self, score: Score, best: Point, axis: Any) -> Point:
        rivals = [self._with(best, axis.name, x) for x in _values(axis) if x != best[axis.name]]
        if rivals and not _REGULARISER.search(axis.name):
            own, *others = score([each | SHORT for each in (best, *rivals)])
            rivals = [rivals[int(np.argmin(others))]] if min(others) < own else []
        if not rivals:
            return best
        own, *others = score([best, *rivals])
        winner = best if own <= min(others) else rivals[int(np.argmin(others))]
        if winner is best or axis.name == "momentum" or _REGULARISER.search(axis.name):
            return winner
        again = self._climb(score, winner)  # Another batch size or model may want another rate.
        return min((winner, again), key=lambda point: score([point])[0])

    def _with(self, point: Point, name: str, value: Any) -> Point:
        changed = self.complete(point | {name: value})
        if name == "momentum" and isinstance(value, float) and max(value, point[name]) < 1:
            # A sum of gradients acts mostly through rate / (1 - momentum): keep that.
            rate = self._rate_of(point).name
            changed[rate] = float(f"{point[rate] * (1 - value) / (1 - point[name]):.2g}")
        return changed


def _rates(axis: Any) -> list[float]:
    if not hasattr(axis, "min_value"):
        return sorted(value for value in axis.values if value > 0)
    low = axis.min_value or axis.max_value / 100
    return [float(f"{math.sqrt(low * axis.max_value):.1g}")]


def _values(axis: Any) -> list[Any]:
    """All of a choice; of a range, a few that are evenly spread."""
    if not hasattr(axis, "min_value"):
        return list(axis.values)
    return list(dict.fromkeys(map(axis.prob_to_value, np.linspace(0, 0.9999, _MOST_VALUES))))
