"""The plan of a comparison: the same climb for each method, then its winner on fresh seeds."""

import math
from typing import Any

from tuning.oracles.climb import Ladder, Pending, PlanningOracle, Point, Score, climb_rate

SEED = "tuner/seed"  # A fresh one.


class ComparisonOracle(PlanningOracle):
    """`rates` has each method's rate to start from, or None if it is not to be tuned."""

    def __init__(self, objective: Any, rates: dict[str, float | None], seeds: range) -> None:
        super().__init__(objective, seed=1)
        self.rates, self.seeds = rates, seeds

    def get_state(self) -> dict[str, Any]:
        return dict(super().get_state(), rates=self.rates, fresh=list(self.seeds))

    def complete(self, point: Point) -> Point:
        return point

    def plan(self, score: Score) -> None:
        """A worker that one method cannot use goes on to the next. All tuning comes first."""
        tuning, finals = [], []
        for method, rate in self.rates.items():
            try:
                best: Point = {"method": method}
                if rate is not None:
                    best = climb_rate(score, best, "learning_rate", Ladder([rate]))
            except Pending as pending:
                tuning += pending.points
                continue
            if rate is None or math.isfinite(score([best])[0]):
                finals += [best | {SEED: seed} for seed in self.seeds]
        raise Pending(tuning + finals)
