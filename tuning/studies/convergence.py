"""Theorem 1 of the Demon paper: its bound, against the suboptimality that is measured.

For a convex f with an L-Lipschitz gradient, a rate in (0, 2 / 3L) and `schedules.Theorem1` as the
momentum, the mean of the first T iterates is within |start - best|**2 / T * (3L/4 + 1 / (2 rate))
of the minimum.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy import optimize, special

import keras_demon
from tuning.report.figures import panels
from tuning.studies.descent import iterates

RATES = (0.1, 0.35, 0.66)
DIMENSIONS, POINTS = 20, 200


class Objective(NamedTuple):
    """`loss(data @ w - offset)`, where `loss` is convex and its curvature is at most 1."""

    data: np.ndarray
    offset: np.ndarray
    loss: Callable[[np.ndarray], float]
    slope: Callable[[np.ndarray], np.ndarray]

    def value(self, w: np.ndarray) -> float:
        return self.loss(self.data @ w - self.offset)

    def gradient(self, w: np.ndarray) -> np.ndarray:
        return self.data.T @ self.slope(self.data @ w - self.offset)


def objectives() -> dict[str, Objective]:
    """Four convex functions, each scaled so that L = 1."""
    generator = np.random.default_rng(0)
    data = generator.normal(size=(POINTS, DIMENSIONS)) * np.geomspace(1, 0.1, DIMENSIONS)
    data /= np.linalg.norm(data, 2)
    target = data @ generator.normal(0, 10, DIMENSIONS) + generator.normal(0, 0.5, POINTS)
    signed = -np.sign(target)[:, None] * data
    return {
        "least squares": Objective(data, target, lambda r: r @ r / 2, lambda r: r),
        "Huber": Objective(
            data, target, lambda r: special.huber(0.3, r).sum(), lambda r: r.clip(-0.3, 0.3)
        ),
        "logistic": Objective(
            2 * signed, 0 * target, lambda r: np.logaddexp(0, r).sum(), special.expit
        ),
        "log-sum-exp": Objective(data, target, special.logsumexp, special.softmax),
    }


def measure(steps: int = 2000) -> pd.DataFrame:
    problems, rows = objectives(), []
    start = np.zeros((len(problems), DIMENSIONS))
    horizons = np.unique(np.geomspace(1, steps, 40).round().astype(int))
    minima = [
        optimize.minimize(f.value, start[0], jac=f.gradient, options={"gtol": 1e-10})
        for f in problems.values()
    ]

    def gradient(points: np.ndarray) -> np.ndarray:
        return np.array([f.gradient(w) for f, w in zip(problems.values(), points, strict=True)])

    for rate in RATES:
        optimizer = keras_demon.SGD(rate, keras_demon.schedules.Theorem1())
        sums = np.cumsum(list(iterates(optimizer, start, gradient, steps - 1)), axis=0)
        for i, ((name, f), best) in enumerate(zip(problems.items(), minima, strict=True)):
            for horizon in horizons:
                gap = f.value(sums[horizon - 1, i] / horizon) - best.fun
                bound = best.x @ best.x / horizon * (3 / 4 + 1 / (2 * rate))
                rows.append((name, rate, horizon, gap, bound))
    return pd.DataFrame(rows, columns=["problem", "rate", "steps", "suboptimality", "bound"])


def summarise(table: pd.DataFrame) -> pd.DataFrame:
    """The bound holds where this stays below 1."""
    ratio = table.assign(worst_ratio_to_bound=table.suboptimality / table.bound)
    return ratio.groupby(["problem", "rate"])[["worst_ratio_to_bound"]].max()


def draw(table: pd.DataFrame) -> Figure:
    figure, grid = panels(table.problem.nunique(), columns=2)
    for axes, (problem, rows) in zip(grid, table.groupby("problem"), strict=True):
        for rate, own in rows.groupby("rate"):
            (line,) = axes.loglog(own.steps, own.suboptimality, label=f"rate {rate} / L")
            axes.loglog(own.steps, own.bound, "--", color=line.get_color())
        axes.set(title=problem, xlabel="steps", ylabel="suboptimality (dashed: bound)")
    grid[0].legend()
    return figure
